//! A library for `LD_PRELOAD`, under which a connection to one loopback port goes to another.
//!
//! `DETOURS` lists pairs such as `4150:5000,4151:5001`. Members share the stored addresses of the
//! homes, so this is how each gets proxies of its own.

use std::ffi::{c_char, c_int, c_void};

type Connect = unsafe extern "C" fn(c_int, *const c_void, u32) -> c_int;

const RTLD_NEXT: *mut c_void = -1isize as *mut c_void;
const AF_INET: u16 = 2;

/// `sockaddr_in`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Address {
    family: u16,
    port: [u8; 2],
    host: [u8; 4],
    padding: [u8; 8],
}

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, symbol: *const c_char) -> Option<Connect>;
}

/// # Safety
/// As for the C library's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn connect(socket: c_int, address: *const c_void, length: u32) -> c_int {
    let is_whole = length as usize == size_of::<Address>();
    let detour =
        is_whole.then(|| unsafe { address.cast::<Address>().read_unaligned() }).and_then(detour);
    let address = detour.as_ref().map_or(address, |it| std::ptr::from_ref(it).cast());
    unsafe { dlsym(RTLD_NEXT, c"connect".as_ptr()).unwrap()(socket, address, length) }
}

fn detour(address: Address) -> Option<Address> {
    let (pairs, from) =
        (std::env::var("DETOURS").ok()?, format!("{}:", u16::from_be_bytes(address.port)));
    let to: u16 = pairs.split(',').find_map(|pair| pair.strip_prefix(&from))?.parse().ok()?;
    (address.family == AF_INET && address.host == [127, 0, 0, 1])
        .then_some(Address { port: to.to_be_bytes(), ..address })
}
