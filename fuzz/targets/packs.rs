#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| nsqshard::fuzz::packs(data));
