//! What `status` and `doctor` show of a home that a reshard has retired.

use serde_json::{Value, json};

use crate::requirements::problems;
use crate::reshard::assert_has;
use crate::support::rig::{Rig, Setup};

fn redrive_backlogs(rig: &Rig, nsqd: &str) -> Vec<Value> {
    let status = rig.status();
    let sources = status["sources"].as_array().unwrap().iter();
    let here = sources.filter(|it| it["topic"] == "test.redrive" && it["nsqd"] == nsqd);
    here.map(|it| it["backlog"].clone()).collect()
}

#[test]
fn the_redrive_topic_of_a_former_first_home_is_shown_for_as_long_as_that_answers() {
    let mut rig = Rig::new(Setup { shards: 2, ..Setup::PLANNED });
    rig.add_home();
    rig.run(1);
    rig.edit_config(&format!("{}, ", rig.home.as_yaml()), "");
    rig.reshard(2, &[]);
    rig.stop_producing();

    let former = rig.home.tcp.clone();
    rig.home.order("/channel/pause?topic=test.redrive&channel=test.router");
    (0..3).for_each(|_| rig.home.publish("test.redrive", "waits"));
    assert_eq!(redrive_backlogs(&rig, &former), [json!(3)]);
    assert_has(
        &problems(&rig, "nsqd_paused")[0],
        &[&format!("test.redrive/test.router on {former}")],
    );

    rig.home.process.kill();
    assert_eq!(redrive_backlogs(&rig, &former), [Value::Null; 0]);
    assert_eq!(rig.status()["notices"], json!([]));
    assert_eq!(problems(&rig, "nsqd_unreachable"), [""; 0]);
}
