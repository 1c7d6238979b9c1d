//! `Member::run` and signals. This is a program of its own, since a signal reaches every test in one.

use std::time::Duration;

use nsqshard::{Config, ErrorKind, Leadership, Member};
use rustix::process::{Signal, getpid, kill_process};

#[tokio::test]
async fn a_second_signal_interrupts_the_handover() {
    let yaml = "cluster: c\njobs: [{name: j, run: ['true']}]\nadmin: {listen: '127.0.0.1:0'}";
    // One signal once it leads, and another during the demotion that the first one starts.
    let signal = async |change| {
        kill_process(getpid(), Signal::TERM)?;
        if matches!(change, Leadership::Demoted { .. }) {
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    let member = Member::new(Config::from_yaml(yaml).unwrap()).id("a").standalone();
    let ended = tokio::time::timeout(Duration::from_secs(40), member.on_leadership(signal).run());
    let error = ended.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);
    assert_eq!(format!("{error:?}"), "stopped by a second signal, with no handover");
}
