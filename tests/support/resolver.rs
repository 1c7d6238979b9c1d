//! A library for `LD_PRELOAD`, under which `localhost` is the address in the file `LOCALHOST_FILE`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

type Lookup =
    unsafe extern "C" fn(*const c_char, *const c_char, *const c_void, *mut c_void) -> c_int;

const RTLD_NEXT: *mut c_void = -1isize as *mut c_void;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, symbol: *const c_char) -> Option<Lookup>;
}

/// # Safety
/// As for the C library's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getaddrinfo(
    host: *const c_char,
    service: *const c_char,
    hints: *const c_void,
    found: *mut c_void,
) -> c_int {
    let is_localhost = !host.is_null() && unsafe { CStr::from_ptr(host) } == c"localhost";
    let file = std::env::var_os("LOCALHOST_FILE").filter(|_| is_localhost);
    let address = file.map(|file| CString::new(std::fs::read(file).unwrap()).unwrap());
    let host = address.as_deref().map_or(host, CStr::as_ptr);
    unsafe { dlsym(RTLD_NEXT, c"getaddrinfo".as_ptr()).unwrap()(host, service, hints, found) }
}
