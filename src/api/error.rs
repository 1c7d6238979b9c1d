//! The library's one error type.

use std::fmt;

/// A fault in the settings, or one that stopped a member.
///
/// Its text names the fault and all its causes, so printing it is enough.
/// [`source`](std::error::Error::source) gives the same causes one by one.
///
/// ```
/// use std::error::Error as _;
/// use std::io;
///
/// let error = nsqshard::Config::load("absent.yaml").err().unwrap();
/// assert_eq!(error.kind(), nsqshard::ErrorKind::Config);
/// let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
/// assert_eq!(cause.unwrap().kind(), io::ErrorKind::NotFound);
/// ```
pub struct Error {
    kind: ErrorKind,
    chain: anyhow::Error,
}

/// What an [`Error`] is about. A server that is down is never one: a member waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The settings or the member's id are not valid, or a file that the settings name cannot be
    /// used.
    Config,
    /// The member cannot listen on its admin address, or for signals.
    Listen,
    /// The built-in handler cannot start, or cannot go on, as when stdout is closed.
    Handler,
    /// The member cannot take part: the cluster is full, or, for a standalone member, the source
    /// channel has another client.
    Cluster,
    /// A second signal ended [`Member::run`](super::Member::run) before it had handed over.
    Interrupted,
    /// The member cannot start its threads, or one of its own tasks has panicked.
    Internal,
}

impl Error {
    /// What it is about, for a program that treats some faults differently.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For a caller that prints every cause itself, and would otherwise print each twice.
    pub(crate) fn into_chain(self) -> anyhow::Error {
        self.chain
    }
}

impl ErrorKind {
    pub(super) fn error(self, cause: impl Into<anyhow::Error>) -> Error {
        Error { kind: self, chain: cause.into() }
    }
}

/// Gives a kind to the error of a `Result`.
pub(super) trait WithKind<T> {
    fn kind(self, kind: ErrorKind) -> Result<T, Error>;
}

impl<T, E: Into<anyhow::Error>> WithKind<T> for Result<T, E> {
    fn kind(self, kind: ErrorKind) -> Result<T, Error> {
        self.map_err(|cause| kind.error(cause))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.chain)
    }
}

/// The same as `Display`, since this is what a `main` that returns it prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.chain.source()
    }
}
