//! A server for the `http` handler that keeps every request.

use std::sync::{Arc, Mutex};

use axum::Json;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::process::listener;

#[derive(Clone)]
pub struct Request {
    pub headers: HeaderMap,
    pub json: Value,
    pub status: u16,
}

pub struct WebServer {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    _runtime: Runtime,
}

impl WebServer {
    pub fn start<A: IntoResponse>(answer: impl Fn(&Value) -> A + Send + Sync + 'static) -> Self {
        let (requests, runtime) = (Arc::new(Mutex::new(Vec::new())), Runtime::new().unwrap());
        let (log, answer) = (Arc::clone(&requests), Arc::new(answer));
        let handle = async move |headers, Json(json): Json<Value>| {
            let mut log = log.lock().unwrap();
            let response = answer(&json).into_response();
            log.push(Request { headers, json, status: response.status().as_u16() });
            response
        };
        let (listener, address) = listener();
        listener.set_nonblocking(true).unwrap();
        runtime.spawn(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            axum::serve(listener, axum::Router::new().fallback(handle)).await
        });
        Self { url: format!("http://{address}/"), requests, _runtime: runtime }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}
