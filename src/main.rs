fn main() -> std::process::ExitCode {
    nsqshard::cli::main()
}

/// Before `main`, Rust points a closed stdout at `/dev/null`, where the `stdout` handler would lose
/// every message. This runs earlier still and fills the gap read-only, so that writes fail.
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
