//! The client side of TLS. The files are read before every handshake, so rotation needs no restart.

use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{AlertDescription, CertificateError};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
pub use tokio_rustls::client::TlsStream;
use tower::layer::layer_fn;
use tower::{ServiceExt, service_fn};

use crate::sys::secret::Tls;
use crate::sys::text_file;

const PROBE_PATIENCE: Duration = Duration::from_millis(500);

/// Passed to every TLS config, since the process's default is for an embedding program to choose.
#[allow(deprecated, reason = "ring lacks only post-quantum key exchange, and builds far faster")]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| ring::default_provider().into());

/// Every HTTP client starts here: reqwest's own builder has no provider, and would panic.
/// It uses no proxy and follows no redirect, so a request goes only where the settings say.
pub fn http_client(files: &Files) -> reqwest::ClientBuilder {
    let (config, files) = (files.client_config(), files.clone());
    let read_first = layer_fn(move |connector| {
        let files = files.clone();
        service_fn(move |target| {
            let (files, connector) = (files.clone(), Clone::clone(&connector));
            async move {
                // With no file named, this may well be plain HTTP.
                if *files.paths != Tls::default() {
                    files.refresh().await;
                }
                ServiceExt::oneshot(connector, target).await
            }
        })
    });
    reqwest::Client::builder()
        .tls_backend_preconfigured(config)
        .connector_layer(read_first)
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
}

/// The `tls` settings of one section. The default trusts the system's roots, and presents no
/// client certificate.
#[derive(Clone, Debug, Default)]
pub struct Files {
    section: &'static str,
    paths: Arc<Tls>,
    /// As of the last [`Self::refresh`]. rustls asks for them in calls that must not block.
    latest: Arc<Mutex<Option<Result<Contents, String>>>>,
}

#[derive(Clone, Debug)]
struct Contents {
    roots: Arc<RootCertStore>,
    identity: Option<Arc<CertifiedKey>>,
}

impl Files {
    pub fn new(section: &'static str, paths: Option<&Tls>) -> Self {
        Self {
            section,
            paths: Arc::new(paths.cloned().unwrap_or_default()),
            latest: Arc::default(),
        }
    }

    pub async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.refresh().await;
        TlsConnector::from(Arc::new(self.client_config())).connect(name, stream).await
    }

    /// Shakes hands and hangs up. In TLS 1.3 a server refuses the client's certificate only after
    /// the handshake, and a client that is busy writing sees just a broken pipe. So this waits
    /// briefly to read that refusal.
    pub async fn probe(&self, host: &str, stream: TcpStream) -> io::Result<()> {
        let mut stream = self.connect(host, stream).await?;
        let _ = stream.shutdown().await;
        match timeout(PROBE_PATIENCE, stream.read(&mut [0])).await {
            Ok(Err(error)) if fault(&error).is_some() => Err(error),
            _ => Ok(()),
        }
    }

    /// Why a connection to this server broke, if TLS is to blame.
    pub async fn refusal(&self, host: &str, port: u16) -> Option<String> {
        let probe = async { self.probe(host, TcpStream::connect((host, port)).await?).await };
        let error = timeout(2 * PROBE_PATIENCE, probe).await.ok()?.err()?;
        fault(&error).map(|_| root_cause(&error))
    }

    /// Runs `read` on a thread that may block.
    pub async fn off_runtime<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Tls { ca_file, cert_file, key_file } = &*self.paths;
        let (paths, files) =
            (Vec::from_iter([ca_file, cert_file, key_file].into_iter().flatten()), self.clone());
        text_file::off_runtime(&paths, move || read(&files)).await
    }

    async fn refresh(&self) {
        let contents = self.off_runtime(Self::read_all).await;
        *self.latest.lock() = Some(contents.map_err(|error| format!("{error:#}")));
    }

    /// Only an HTTP client that names no file gets here without a refresh. It needs just the
    /// system's roots, which are read once for the whole process.
    fn contents(&self) -> Result<Contents, String> {
        let latest = self.latest.lock().clone();
        latest.unwrap_or_else(|| self.read_all().map_err(|error| format!("{error:#}")))
    }

    fn read_all(&self) -> Result<Contents> {
        Ok(Contents { identity: self.identity()?.map(Arc::new), roots: self.roots()? })
    }

    pub fn roots(&self) -> Result<Arc<RootCertStore>> {
        static SYSTEM: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.into()
        });
        let read = || {
            let Some(path) = &self.paths.ca_file else {
                ensure!(
                    !SYSTEM.is_empty(),
                    "is needed, since this system has no root certificates"
                );
                return Ok(Arc::clone(&SYSTEM));
            };
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(path)?);
            ensure!(!roots.is_empty(), "{} holds no valid certificate", path.display());
            Ok(roots.into())
        };
        read().with_context(|| self.setting("ca_file"))
    }

    /// The client's certificate and key as PEM, for a library that takes nothing else.
    pub fn identity_pem(&self) -> Result<Option<(String, String)>> {
        self.identity()?;
        self.identity_paths().map(|(cert, key)| Ok((read(cert)?, read(key)?))).transpose()
    }

    fn identity(&self) -> Result<Option<CertifiedKey>> {
        let Some((cert, key)) = self.identity_paths() else { return Ok(None) };
        let chain = certificates(cert).with_context(|| self.setting("cert_file"))?;
        let pair = || {
            // The cause is dropped, since it may quote a line of the key.
            let secret = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes())
                .map_err(|_| anyhow!("{} holds no unencrypted PEM key", key.display()))?;
            CertifiedKey::from_der(chain, secret, &PROVIDER)
                .with_context(|| format!("cannot use {} with {}", key.display(), cert.display()))
        };
        pair().map(Some).with_context(|| self.setting("key_file"))
    }

    fn identity_paths(&self) -> Option<(&Path, &Path)> {
        self.paths.cert_file.as_deref().zip(self.paths.key_file.as_deref())
    }

    /// Reads every file.
    pub fn check(&self) -> Result<()> {
        self.read_all().map(drop)
    }

    fn setting(&self, name: &str) -> String {
        format!("{}.tls.{name}", self.section)
    }

    fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_safe_default_protocol_versions()
            .expect("ring has them all")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self.clone()))
            .with_client_cert_resolver(Arc::new(self.clone()));
        // A resumed session would stand on the certificates of its first handshake.
        config.resumption = Resumption::disabled();
        config
    }
}

fn read(path: &Path) -> Result<String> {
    text_file::read(path, ByteSize::mib(4))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read(path)?.as_bytes()).collect();
    let found = found.ok().filter(|found| !found.is_empty());
    found.with_context(|| format!("{} holds no PEM certificate", path.display()))
}

/// rustls's own verifier, over the roots as they are now.
impl ServerCertVerifier for Files {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // The client's own files are checked too, since `resolve` has no way to report on them.
        let roots = self.contents().map_err(rustls::Error::General)?.roots;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots, Arc::clone(&PROVIDER));
        let verifier =
            verifier.build().map_err(|error| rustls::Error::General(error.to_string()))?;
        verifier.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, leaf, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signed, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

impl ResolvesClientCert for Files {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.contents().ok()?.identity
    }

    fn has_certs(&self) -> bool {
        self.identity_paths().is_some()
    }
}

/// The innermost cause of `error`, in a user's words if it lies in TLS or in this process.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    use AlertDescription::{BadCertificate, CertificateExpired, CertificateRequired};
    use AlertDescription::{CertificateUnknown, DecryptError, UnknownCA};
    use rustls::Error::{AlertReceived, General, InvalidCertificate, InvalidMessage};
    match fault(error) {
        Some(InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        )) => "the server's certificate is not signed by a trusted CA; check tls.ca_file".into(),
        Some(InvalidCertificate(why)) => format!("the server's certificate is refused: {why}"),
        Some(AlertReceived(CertificateRequired)) => {
            "the server requires a client certificate; set tls.cert_file and tls.key_file".into()
        }
        Some(AlertReceived(
            why @ (BadCertificate | CertificateExpired | CertificateUnknown | DecryptError
            | UnknownCA),
        )) => format!("the server refused the client certificate ({why:?}); check tls.cert_file"),
        Some(InvalidMessage(why)) => format!("the server does not answer in TLS ({why:?})"),
        Some(General(text)) => text.clone(),
        Some(other) => format!("TLS failed: {other}"),
        None if causes(error).any(is_out_of_descriptors) => {
            "this process has run out of file descriptors; raise `ulimit -n`".into()
        }
        None => causes(error).last().unwrap_or(error).to_string(),
    }
}

fn is_out_of_descriptors(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref().and_then(Errno::from_io_error) == Some(Errno::MFILE)
}

/// The failure of TLS behind `error`, if there is one.
pub fn fault<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // The `source` of an I/O error skips the error that it wraps.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}
