//! The whole system, on real nsqd and etcd. `docs/testing.md` says what runs the ignored tests.

mod admin_access;
mod admin_connections;
mod backlog;
mod chaos;
mod checker;
mod commands;
mod crashes;
mod dead_letters;
mod destroy;
mod doctor;
mod embedding;
mod etcd_faults;
mod exec_handler;
mod former_homes;
mod http_connections;
mod http_handler;
mod jobs;
mod leadership;
mod library;
mod many_nsqd;
mod metric_reader;
mod moves;
mod nsq_handler;
mod nsqd_faults;
mod parked_homes;
mod parked_keys;
mod python;
mod reach;
#[path = "../release/mod.rs"]
mod release;
mod reload;
mod requirements;
mod reshard;
mod routing;
mod scale;
mod security;
mod services;
mod shelves;
mod standalone;
mod steering;
#[path = "../support/mod.rs"]
mod support;
mod typos;
mod unreadable_records;
mod upgrade;
