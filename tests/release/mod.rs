//! The released versions, which this tree must stay compatible with.

/// Also compiles each release's program in `library/` against this tree.
macro_rules! releases {
    ($($commit:literal),* $(,)?) => {
        pub const RELEASES: &[&str] = &[$($commit),*];
        $(const _: () = {
            #[allow(dead_code, deprecated, clippy::all, reason = "the program is frozen")]
            mod program {
                include!(concat!("library/", $commit, ".rs"));
            }
        };)*
    };
}

releases! {
    "528a53e",
}
