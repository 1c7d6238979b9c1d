//! Shares the machine among the tasks of the sources, and does what it says.
//!
//! A source's task calls the machine itself, so a message that need not wait costs no further task.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::machine::{Action, Event, Offer, ServerId, SourceId, TimeOrder};
use super::reporter::Reporter;
use super::skew;
use crate::config::Nsqd;
use crate::nsq::subscription::Prompter;
use crate::nsq::{Channel, Http, Message, Receipt};
use crate::records::pack::Origin;
use crate::stream::context::RoleContext;
use crate::stream::router::discovery::Tips;
use crate::stream::router::homes::{Homes, Sender};
use crate::stream::router::known_sources::KnownSources;
use crate::sys::clock::unix_time;
use crate::sys::tasks::{self, Task};

/// The router's end. Dropping it stops the readings.
pub struct Interleaver {
    shared: Arc<Mutex<Shared>>,
    router_drain: CancellationToken,
    /// In Unix nanoseconds, if an earlier router has read a source. Nothing that it routed is later.
    took_over_at: Option<i64>,
    _tasks: [Task; 2],
}

/// One source's end. The others wait for that source until this is dropped.
pub struct Inlet {
    shared: Arc<Mutex<Shared>>,
    router_drain: CancellationToken,
    id: SourceId,
}

struct Shared {
    machine: TimeOrder,
    homes: Arc<Homes>,
    /// For batches of several sources.
    sender: Sender,
    sources: BTreeMap<SourceId, (Sender, Prompter)>,
    requests: UnboundedSender<Request>,
    /// When the task will next call the machine unasked.
    alarm_at: Option<Instant>,
    tips: Tips,
    known: watch::Sender<KnownSources>,
    reporter: Reporter,
}

enum Request {
    Read(ServerId, Nsqd, Option<String>),
    Alarm(Instant),
}

impl Interleaver {
    pub fn start(
        context: &RoleContext,
        homes: Arc<Homes>,
        known: &watch::Sender<KnownSources>,
        tips: Tips,
    ) -> Self {
        let (settings, layout) = (&context.config.source, &context.layout);
        let topics = settings.topics.iter().filter(|it| !layout.writes_to(it)).cloned().collect();
        let machine = TimeOrder::new(
            (topics, context.config.source_channel()),
            layout.homes.len().min(layout.shard_count.get() as usize),
            settings.max_wait,
            Instant::now(),
        );
        let (sender, receipts) = homes.sender(Origin::default(), false);
        let (requests, inbox) = unbounded_channel();
        let shared = Arc::new(Mutex::new(Shared {
            machine,
            homes,
            sender,
            sources: BTreeMap::new(),
            requests,
            alarm_at: None,
            tips,
            known: known.clone(),
            reporter: Reporter::new(&context.nsq.telemetry, settings.max_wait),
        }));
        let of_clocks = Arc::clone(&shared);
        let nsqds = move || of_clocks.lock().machine.nsqds().cloned().collect();
        let _tasks = [
            // Its own client, so that a reading never queues behind those of the subscriptions.
            tasks::spawn(run(Arc::clone(&shared), Http::new(&context.config.nsq), inbox, receipts)),
            tasks::spawn(skew::keep_measuring(context.nsq.clone(), nsqds)),
        ];
        let has_predecessor =
            known.borrow().records().any(|it| settings.topics.contains(&it.topic));
        let took_over_at = has_predecessor.then(|| unix_time().as_nanos() as i64);
        Self { shared, router_drain: context.drain.clone(), took_over_at, _tasks }
    }

    /// `None` if `channel` has no part in the order, as the redrive topic has not.
    pub fn add(&self, channel: &Channel) -> Option<Inlet> {
        let mut shared = self.shared.lock();
        let overtaken = self.took_over_at.filter(|_| !shared.known.borrow().was_awaited(channel));
        let id = shared.machine.add(channel, overtaken, Instant::now())?;
        Some(Inlet {
            shared: Arc::clone(&self.shared),
            router_drain: self.router_drain.clone(),
            id,
        })
    }

    pub fn set_searching(&self, is_searching: bool) {
        self.shared.lock().tell([Event::Searching(is_searching)]);
    }
}

impl Inlet {
    /// The source's receipts go where those of `sender` do.
    pub fn connect(&self, channel: &Channel, sender: Sender, prompter: Prompter) {
        let mut shared = self.shared.lock();
        shared.sources.insert(self.id, (sender, prompter));
        shared.tell([Event::Subscribed(self.id, channel.name.clone())]);
    }

    /// Returns the same as [`Self::waiting`].
    pub fn offer(&self, offer: Offer) -> Vec<usize> {
        let mut shared = self.shared.lock();
        shared.tell([Event::Offer(self.id, offer)]);
        shared.machine.waiting(self.id)
    }

    pub fn waiting(&self) -> Vec<usize> {
        self.shared.lock().machine.waiting(self.id)
    }

    /// For a source that begins to drain. Returns what is withheld for each home, unless its
    /// messages go on as before.
    pub fn withheld(&self) -> Option<Vec<usize>> {
        self.router_drain.is_cancelled().then(|| self.shared.lock().machine.close(self.id))?
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        let mut shared = self.shared.lock();
        // The others must not take its end for a sign that it has nothing older.
        if self.router_drain.is_cancelled() {
            shared.machine.close(self.id);
        }
        shared.sources.remove(&self.id);
        shared.tell([Event::Ended(self.id)]);
    }
}

impl Shared {
    fn tell(&mut self, events: impl IntoIterator<Item = Event>) {
        let now = Instant::now();
        events.into_iter().for_each(|event| self.machine.handle(event, now));
        // A deadline that has moved later only costs one early wake, which is cheaper.
        if let Some(at) = self.machine.advance(now)
            && self.alarm_at.is_none_or(|alarm_at| at < alarm_at)
        {
            self.alarm_at = Some(at);
            let _ = self.requests.send(Request::Alarm(at));
        }
        self.machine.take_actions().into_iter().for_each(|action| self.perform(action));
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Publish(shard, batch) => self.homes.publish(&self.sender, shard, batch),
            Action::PublishAlone(id, shard, batch) => {
                self.homes.publish(&self.sources[&id].0, shard, batch)
            }
            Action::Receipt(id, receipt) => {
                if let Some((sender, _)) = self.sources.get(&id) {
                    let _ = sender.reply_to.send(receipt);
                }
            }
            Action::Read(id, nsqd, channel) => {
                let _ = self.requests.send(Request::Read(id, nsqd, channel));
            }
            Action::Locate(id) => _ = self.sources.get(&id).inspect(|(_, it)| it.locate()),
            Action::Found(channel) => self.tips.add(channel),
            Action::Gone(channel) => self.tips.remove(&channel),
            Action::CountLate(count) => self.reporter.count_late(count),
            Action::CountUnproved(count) => self.reporter.count_unproved(count),
            Action::Report(report) => {
                self.known.send_if_modified(|known| known.set_overtaken(&report.overtaken));
                self.reporter.publish(report);
            }
        }
    }
}

async fn run(
    shared: Arc<Mutex<Shared>>,
    http: Http,
    mut inbox: UnboundedReceiver<Request>,
    mut receipts: UnboundedReceiver<Receipt<Message>>,
) {
    let read = async |id, nsqd: Nsqd, channel: Option<String>, last| {
        (id, http.counters(&nsqd, channel.as_deref(), last).await.ok())
    };
    let mut last_answers = BTreeMap::new();
    let (mut readings, mut confirmed) = (FuturesUnordered::new(), Vec::new());
    let mut alarm = pin!(sleep_until(Instant::now()));
    let mut is_set = true;
    loop {
        tokio::select! {
            Some(request) = inbox.recv() => match request {
                Request::Read(id, nsqd, channel) => {
                    readings.push(read(id, nsqd, channel, last_answers.remove(&id)));
                }
                Request::Alarm(at) => {
                    alarm.as_mut().reset(at);
                    is_set = true;
                }
            },
            Some((id, answer)) = readings.next() => {
                let topics = answer.as_ref().map(|it| Arc::clone(&it.topics));
                last_answers.extend(answer.map(|it| (id, it)));
                let mut shared = shared.lock();
                shared.tell([Event::Reading(id, topics)]);
                last_answers.retain(|&id, _| shared.machine.has_server(id));
            }
            _ = receipts.recv_many(&mut confirmed, usize::MAX) => {
                shared.lock().tell(confirmed.drain(..).map(Event::Receipt));
            }
            () = &mut alarm, if is_set => {
                let mut shared = shared.lock();
                (shared.alarm_at, is_set) = (None, false);
                shared.tell([]);
                shared.reporter.tick();
            }
        }
    }
}
