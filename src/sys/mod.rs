//! What any server needs from its machine: clocks, threads, files, TLS and child processes.

pub mod backoff;
pub mod child;
pub mod clock;
pub mod fence;
pub mod listener;
mod output_pipes;
pub mod secret;
pub mod slot;
pub mod tasks;
pub mod text_file;
pub mod tls;
