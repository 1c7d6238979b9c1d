//! Who may change things, and see keys and bodies.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use constant_time_eq::constant_time_eq;

use super::commands::Refusal;
use crate::config::Live;
use crate::sys::text_file::reveal_off_runtime;

#[derive(Clone)]
pub struct AccessCheck {
    config: Live,
    on_loopback: bool,
}

impl AccessCheck {
    pub fn new(config: Live, on_loopback: bool) -> Self {
        Self { config, on_loopback }
    }

    pub async fn check(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(token) = self.config.borrow().admin.token.clone() else {
            return judge(None, self.on_loopback, headers);
        };
        // The token is read for each request, so that a rotated file counts at once.
        let unreadable = |_| Refusal::new(StatusCode::FORBIDDEN, "admin.token cannot be read");
        let token = reveal_off_runtime(&token).await.map_err(unreadable)?;
        judge(Some(&token), self.on_loopback, headers)
    }
}

pub async fn require(State(access): State<AccessCheck>, request: Request, next: Next) -> Response {
    let Err(refusal) = access.check(request.headers()).await else {
        return next.run(request).await;
    };
    let mut response = refusal.into_response();
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn judge(token: Option<&str>, on_loopback: bool, headers: &HeaderMap) -> Result<(), Refusal> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    if let Some(token) = token {
        let offered = text(header::AUTHORIZATION).and_then(|it| it.split_once(' '));
        let offered = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        return match offered {
            Some((_, offered)) if constant_time_eq(offered.as_bytes(), token.as_bytes()) => Ok(()),
            _ => Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "this needs admin.token, as a bearer token",
            )),
        };
    }
    let host = text(header::HOST).unwrap_or_default();
    let why = if !on_loopback {
        "the admin port is not on loopback, so this needs admin.token to be set"
    } else if !is_loopback(host) {
        // Guards against DNS rebinding, where a site points a name of its own at 127.0.0.1.
        "without admin.token, this is served only under a loopback address or localhost"
    } else if text(header::ORIGIN).is_some_and(|origin| origin != format!("http://{host}")) {
        "this is not served to another site's page"
    } else {
        return Ok(());
    };
    Err(Refusal::new(StatusCode::FORBIDDEN, why))
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name == "localhost" || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(token: Option<&str>, on_loopback: bool, headers: &[(&'static str, &str)]) -> bool {
        let headers =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        judge(token, on_loopback, &headers.collect()).is_ok()
    }

    #[test]
    fn a_token_that_is_set_is_needed_everywhere() {
        for on_loopback in [true, false] {
            let offer = |value| {
                admits(Some("abc"), on_loopback, &[("host", "localhost"), ("authorization", value)])
            };
            assert!(offer("Bearer abc") && offer("bearer abc"));
            assert!(!offer("Bearer ab") && !offer("Basic abc") && !offer("abc") && !offer(""));
        }
    }

    #[test]
    fn with_no_token_only_this_machine_and_this_page_get_in() {
        for host in ["localhost:4180", "127.0.0.1:4180", "[::1]:4180"] {
            assert!(admits(None, true, &[("host", host)]));
            assert!(admits(None, true, &[("host", host), ("origin", &format!("http://{host}"))]));
            assert!(!admits(None, true, &[("host", host), ("origin", "http://localhost:8000")]));
            assert!(!admits(None, true, &[("host", host), ("origin", "null")]));
            assert!(!admits(None, false, &[("host", host)]));
        }
        assert!(!admits(None, true, &[("host", "localhost.example:4180")]));
        assert!(!admits(None, true, &[]));
    }
}
