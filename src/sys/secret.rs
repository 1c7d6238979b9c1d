//! Passwords, tokens and certificates.

use std::fmt;
use std::path::PathBuf;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Written as text, which is how a variable gives it, or as `{file: PATH}`.
#[derive(Clone, PartialEq)]
pub enum Secret {
    Text(String),
    File(PathBuf),
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // The cause is dropped, since it would quote the value.
        let refuse =
            |_| de::Error::custom("must be {file: PATH}, or text in quotes, and not empty");
        input.deserialize_any(SecretVisitor).map_err(refuse)
    }
}

struct SecretVisitor;

impl<'de> Visitor<'de> for SecretVisitor {
    type Value = Secret;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a secret")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Secret, E> {
        match text.trim() {
            "" => Err(E::custom("empty")),
            text => Ok(Secret::Text(text.to_owned())),
        }
    }

    /// Not derived: an unknown name, which may be the secret, would end up in the error's path.
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Secret, A::Error> {
        if map.next_key::<String>()?.as_deref() == Some("file") {
            let path = map.next_value()?;
            if map.next_key::<String>()?.is_none() {
                return Ok(Secret::File(path));
            }
        }
        Err(de::Error::custom("not {file: PATH}"))
    }
}

/// PEM files. With no `ca_file`, the system's roots are trusted.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}
