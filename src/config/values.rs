//! The kinds of value that settings take, each with its own syntax check.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// A server's `host:port`, or `https://host:port`. The host is resolved at each connect.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub https: bool,
}

impl Address {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.to_owned(), port, https: false }
    }

    /// Whether it stands for every address of a machine, as `0.0.0.0` and `[::]` do.
    pub fn is_wildcard(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
    }

    /// Where this machine reaches its own listener. Either wildcard takes IPv4.
    pub fn dialled_locally(&self) -> Self {
        if self.is_wildcard() { Self::new("127.0.0.1", self.port) } else { self.clone() }
    }

    pub fn url(&self) -> String {
        if self.https { self.to_string() } else { format!("http://{self}") }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('@') {
            // The text is not quoted, since it may hold a password.
            return Err("must be host:port, with no user or password".to_owned());
        }
        let parse = || {
            let secure = text.strip_prefix("https://");
            let bare =
                secure.or(text.strip_prefix("http://")).unwrap_or(text).trim_end_matches('/');
            let (host, port) = bare.rsplit_once(':')?;
            let is_name = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            // A template such as `$(POD_IP):4250` cannot know the family, so brackets are optional.
            let unbracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            let host = match unbracketed.unwrap_or(host) {
                ip if ip.parse::<IpAddr>().is_ok() => ip,
                _ => (!host.is_empty() && host.chars().all(is_name)).then_some(host)?,
            };
            Some(Self { https: secure.is_some(), ..Self::new(host, port.parse().ok()?) })
        };
        parse().ok_or_else(|| format!("{text:?} must be host:port, such as 127.0.0.1:4150"))
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.https {
            f.write_str("https://")?;
        }
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// One nsqd, written `host:port` when its HTTP port is the next one up, or as `{tcp, http}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Nsqd {
    pub tcp: Address,
    pub http: Address,
}

impl fmt::Display for Nsqd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tcp.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Nsqd {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let nsqd = input.deserialize_any(NsqdVisitor)?;
        if nsqd.tcp.https {
            let problem = "the TCP port takes no https://; set nsq.tls, or write {tcp: host:port, http: https://host:port}";
            return Err(de::Error::custom(problem));
        }
        Ok(nsqd)
    }
}

struct NsqdVisitor;

impl<'de> Visitor<'de> for NsqdVisitor {
    type Value = Nsqd;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("host:port or {tcp: host:port, http: host:port}")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Nsqd, E> {
        let tcp: Address = text.parse().map_err(E::custom)?;
        let port = tcp.port.checked_add(1).ok_or_else(|| {
            E::custom(format!("{text:?} has no next port; write {{tcp: ..., http: ...}}"))
        })?;
        Ok(Nsqd { http: Address { port, ..tcp.clone() }, tcp })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Nsqd, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Ports {
            tcp: Address,
            http: Address,
        }
        let Ports { tcp, http } = Ports::deserialize(MapAccessDeserializer::new(map))?;
        Ok(Nsqd { tcp, http })
    }
}

/// A list, or one string with commas, which is all that an environment variable can hold.
pub fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    input.deserialize_any(ListVisitor(PhantomData))
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list, such as [a, b]")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.map(|item| T::deserialize(item.into_deserializer())).collect()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}

/// For a setting that may be left out, but not left empty.
pub fn not_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(input).map(Some)
}

pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let parse = |text: &str| humantime::parse_duration(text).ok();
    parsed(input, parse, "a duration with a unit, such as 500ms, 5s or 2m")
}

pub fn size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    let parse = |text: &str| text.parse::<bytesize::ByteSize>().ok()?.0.try_into().ok();
    parsed(input, parse, "a size, such as 512KiB or 64MiB")
}

pub fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let parse = |text: &str| text.parse().ok().filter(|it| (0.001..=1e9).contains(it));
    parsed(input, parse, "a number of messages a second, from 0.001 to 1000000000, or left out")
        .map(Some)
}

pub fn url<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Url>, D::Error> {
    let is_http = |url: &Url| matches!(url.scheme(), "http" | "https");
    let url = String::deserialize(input)?.parse::<Url>().ok().filter(is_http);
    // The text is not quoted, since it may hold a password.
    let problem = "must be an http:// or https:// URL, such as http://127.0.0.1:8080/";
    url.map(Some).ok_or_else(|| de::Error::custom(problem))
}

pub fn headers<'de, D: Deserializer<'de>>(input: D) -> Result<HeaderMap, D::Error> {
    let header = |(name, value): (String, String)| {
        let mut value = value.parse::<HeaderValue>().ok();
        // Keeps a token out of `Debug`.
        value.iter_mut().for_each(|value| value.set_sensitive(true));
        let parsed = name.parse::<HeaderName>().ok().zip(value);
        parsed.ok_or_else(|| {
            de::Error::custom(format!("{name:?} is not a valid header, or its value is not"))
        })
    };
    BTreeMap::deserialize(input)?.into_iter().map(header).collect()
}

pub fn parsed<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: impl Fn(&str) -> Option<T>,
    allowed: &str,
) -> Result<T, D::Error> {
    let text = String::deserialize(input)?;
    parse(text.trim()).ok_or_else(|| de::Error::custom(format!("{text:?} must be {allowed}")))
}

/// nsqd's rule for topics and channels, which cluster names and member ids follow too.
pub fn check_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.ends_with("#ephemeral") {
        Err(format!("{name:?} is ephemeral, so nsqd would drop its messages; remove #ephemeral"))
    } else if (1..=64).contains(&name.len()) && name.chars().all(allowed) {
        Ok(())
    } else {
        Err(format!("{name:?} must be 1 to 64 letters, digits, dots, underscores or hyphens"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ip_address_of_either_family_may_have_brackets_or_not() {
        let read = |text: &str| text.parse::<Address>().map(|it| it.to_string()).ok();
        for (text, stored) in [
            ("fd00::2:4250", "[fd00::2]:4250"),
            ("[fd00::2]:4250", "[fd00::2]:4250"),
            ("https://1:2:3:4:5:6:7:8:443", "https://[1:2:3:4:5:6:7:8]:443"),
            ("[10.0.0.1]:4250", "10.0.0.1:4250"),
        ] {
            assert_eq!(read(text).as_deref(), Some(stored));
        }
        for text in ["::1", "fd00::2", "[fd00::2]", "1:2:3:4:5:6:7:8", "[name]:1", "a:b:1"] {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn a_wildcard_is_dialled_over_ipv4_loopback() {
        let dialled = |text: &str| text.parse::<Address>().unwrap().dialled_locally().to_string();
        let expected = ["127.0.0.1:1", "127.0.0.1:1", "[::1]:1"];
        assert_eq!(["[::]:1", "0.0.0.0:1", "[::1]:1"].map(dialled), expected);
    }
}
