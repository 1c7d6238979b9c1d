fn main() -> std::process::ExitCode {
    nsqshard::cli::main()
}

/// If the process starts with stdout closed, Rust's runtime opens `/dev/null` in its place, where
/// the `stdout` handler would lose every message. This runs before the runtime and opens it
/// read-only instead, so that writes fail and the member stops.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static KEEP_STDOUT_CLOSED: extern "C" fn() = {
    extern "C" fn fill_closed_descriptors() {
        use std::os::fd::AsRawFd;
        while let Ok(filler) = std::fs::File::open("/dev/null")
            && filler.as_raw_fd() <= 1
        {
            std::mem::forget(filler);
        }
    }
    fill_closed_descriptors
};
