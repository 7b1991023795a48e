//! The HTTP client for the hub's API. Getting no answer is an `Io` error. A refusal by the hub has another kind.

use std::fmt::Display;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_RANGE, ETAG, LOCATION, RANGE, RETRY_AFTER};
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::blob::{Blob, CachePermissions};
use super::names::{Commit, Etag, FilePath, Repository, Revision};
use super::proxy;
use super::retry::{Attempt, AttemptError};
use crate::charset;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, error};

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// On a redirect to a storage host, these headers describe the file in place of `ETag` and `Content-Length`.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";
/// The characters that are escaped in one component of a URL, and in a path of several.
const COMPONENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');
const PATH: &AsciiSet = &COMPONENT.remove(b'/');

/// A repository at one commit.
pub struct RepositoryListing {
    pub commit: Commit,
    /// The repository's files, except those whose names are not safe as paths.
    pub files: Vec<FilePath>,
    pub permissions: CachePermissions,
}

/// A file's bytes from `offset` on.
pub struct ContentStream {
    pub offset: u64,
    pub reader: Box<dyn Read>,
}

/// One repository on one endpoint.
pub struct HubClient<'a> {
    agent: Agent,
    endpoint: &'a str,
    /// The endpoint's scheme, host and port. Only this origin gets `authorization`.
    origin: String,
    authorization: Option<HeaderValue>,
    repository: &'a Repository,
}

impl<'a> HubClient<'a> {
    pub fn new(endpoint: &'a str, token: Option<&str>, timeout: Duration, repository: &'a Repository) -> Result<Self> {
        let endpoint = endpoint.trim_end_matches('/');
        let origin = endpoint.parse().ok().as_ref().and_then(origin);
        let origin = origin.ok_or_else(|| error!(InvalidInput, "the endpoint {endpoint:?} is not an HTTP address"))?;
        let token = token.map(|token| charset::decode_lossy(token.as_bytes()));
        let token = token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let Ok(mut authorization) = token.map(|token| HeaderValue::try_from(format!("Bearer {token}"))).transpose()
        else {
            bail!(InvalidInput, "the token holds a line break or another control character")
        };
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));

        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but the alternative is a long C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let timeout = Some(timeout);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(origin.starts_with("https:"))
            .user_agent(concat!("vkserve/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout);
        Ok(Self { agent: config.build().new_agent(), endpoint, origin, authorization, repository })
    }

    pub fn list(&self, revision: &Revision) -> Attempt<RepositoryListing> {
        let pinned = revision.commit();
        let name = pinned.as_ref().map_or(revision.as_str(), Commit::as_str);
        let url = format!(
            "{}/api/models/{}/revision/{}",
            self.endpoint,
            self.repository,
            utf8_percent_encode(name, COMPONENT)
        );
        let body = self.request(Method::GET, url, 0)?.into_body().into_with_config().limit(MAX_LISTING_BYTES);
        let unreadable =
            |cause: &dyn Display| error!(Io, "cannot read the list of files from {}: {cause}", self.origin);
        let bytes = body.read_to_vec().map_err(|cause| AttemptError::transient(unreadable(&cause)))?;
        let listing: Value = serde_json::from_str(&String::from_utf8_lossy(&bytes)).map_err(|cause| {
            let error = unreadable(&cause);
            if cause.is_syntax() { AttemptError::Permanent(error) } else { AttemptError::transient(error) }
        })?;
        let invalid = || error!(Io, "{} sent no valid commit and list of files", self.origin);
        let commit = listing["sha"].as_str().and_then(Commit::new).ok_or_else(invalid)?;
        let files = listing["siblings"].as_array().ok_or_else(invalid)?;
        if pinned.is_some_and(|pinned| pinned != commit) {
            return Err(error!(Io, "{} answered with another commit, {commit}", self.origin).into());
        }
        let files = files.iter().filter_map(|file| FilePath::new(file["rfilename"].as_str()?)).collect_small();
        Ok(RepositoryListing { commit, files, permissions: self.permissions(&listing) })
    }

    /// A mirror may not say whether a repository is private. The repository then counts as private if a token was sent.
    fn permissions(&self, listing: &Value) -> CachePermissions {
        let is_private = listing["private"].as_bool().unwrap_or(self.authorization.is_some());
        let is_gated = !matches!(listing["gated"], Value::Null | Value::Bool(false));
        if is_private || is_gated { CachePermissions::Owner } else { CachePermissions::Default }
    }

    pub fn describe(&self, commit: &Commit, file: &FilePath) -> Attempt<Blob> {
        let response = self.request(Method::HEAD, self.file_url(commit, file), 0)?;
        let header = |name: &str| text(response.headers(), name);
        let etag = header(LINKED_ETAG).or(header(ETAG.as_str()));
        let etag = etag.and_then(|etag| Etag::new(etag.trim_start_matches("W/").trim_matches('"')));
        let size = header(LINKED_SIZE).or(header(CONTENT_LENGTH.as_str())).and_then(|size| size.parse().ok());
        let invalid = || error!(Io, "{} sent no valid ETag and size for {file}", self.origin);
        Ok(Blob { etag: etag.ok_or_else(invalid)?, size: size.ok_or_else(invalid)? })
    }

    /// The content of `file` from `offset` on, or from its start if the server does not send that range.
    pub fn open(&self, commit: &Commit, file: &FilePath, offset: u64) -> Attempt<ContentStream> {
        let response = self.request(Method::GET, self.file_url(commit, file), offset)?;
        let range = text(response.headers(), CONTENT_RANGE.as_str()).unwrap_or_default();
        let offset = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {offset}-")) => offset,
            _ => return self.open(commit, file, 0),
        };
        Ok(ContentStream { offset, reader: Box::new(response.into_body().into_reader()) })
    }

    fn file_url(&self, commit: &Commit, file: &FilePath) -> String {
        format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.repository, utf8_percent_encode(file.as_str(), PATH))
    }

    /// Asks for the bytes of `url` from `offset` on. Only with an offset can the answer be 206 or 416.
    ///
    /// Redirects are followed here, so that the token goes only to the endpoint. Error messages name only origins,
    /// because a storage host's URLs are signed.
    fn request(&self, method: Method, mut url: String, offset: u64) -> Attempt<Response<Body>> {
        let mut linked_etag = None;
        for _ in 0..=MAX_REDIRECTS {
            let uri: Uri = url.parse().unwrap_or_default();
            let host = origin(&uri).ok_or_else(|| error!(Io, "{} redirects to an invalid address", self.origin))?;
            let mut response = self.send(&method, &uri, &host, offset)?;

            // The hub's hash takes precedence over the ETag of the storage host.
            linked_etag = linked_etag.or_else(|| response.headers().get(LINKED_ETAG).cloned());
            if let Some(etag) = &linked_etag {
                response.headers_mut().insert(LINKED_ETAG, etag.clone());
            }
            let status = response.status();
            let headers = response.headers();
            let describes = method == Method::HEAD && linked_etag.is_some() && headers.contains_key(LINKED_SIZE);
            let answers_range =
                offset > 0 && matches!(status, StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE);
            match text(headers, LOCATION.as_str()).filter(|_| status.is_redirection()) {
                Some(_) if describes => return Ok(response),
                Some(location) => url = resolve(&host, uri.path(), location),
                None if status == StatusCode::OK || answers_range => return Ok(response),
                None => return Err(self.status_failure(&host, status, headers)),
            }
        }
        Err(error!(Io, "{} redirects more than {MAX_REDIRECTS} times", self.origin).into())
    }

    /// Sends one request to `uri`, whose origin is `host`.
    fn send(&self, method: &Method, uri: &Uri, host: &str, offset: u64) -> Attempt<Response<Body>> {
        let mut request = Request::builder().method(method).uri(uri);
        if let Some(authorization) = self.authorization.as_ref().filter(|_| host == self.origin) {
            request = request.header(AUTHORIZATION, authorization);
        }
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        let request = request.body(()).map_err(|cause| error!(Internal, "cannot make a request: {cause}"))?;
        let (variable, proxy) = proxy::from_env(uri)?.unzip();
        self.agent.run(self.agent.configure_request(request).proxy(proxy).build()).map_err(|cause| {
            let route = variable.map(|variable| format!(" through the proxy in {variable}")).unwrap_or_default();
            let error = error!(Io, "cannot reach {host}{route}: {cause}");
            if is_transient(&cause) { AttemptError::transient(error) } else { AttemptError::Permanent(error) }
        })
    }

    fn status_failure(&self, host: &str, status: StatusCode, headers: &HeaderMap) -> AttemptError {
        let advice = match self.authorization {
            Some(_) => "check the name and the revision, and that the token gives access",
            None => "check the name and the revision, and set HF_TOKEN if the repository is private or gated",
        };
        let error = error!(Io, "{host} answered {status}");
        match status.as_u16() {
            401 | 403 | 404 if host == self.origin => error!(NotFound, "{error}; {advice}").into(),
            408 | 429 | 500.. => {
                AttemptError::Transient { error, retry_after: retry_after(headers, SystemTime::now()) }
            }
            _ => error.into(),
        }
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns true for a network failure. A bad certificate, which rustls reports as invalid data, is permanent.
fn is_transient(cause: &ureq::Error) -> bool {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
    match cause {
        Io(cause) => cause.kind() != io::ErrorKind::InvalidData,
        _ => matches!(cause, Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) | Protocol(_)),
    }
}

/// The wait that an answer asks for: in `Retry-After`, or in the hub's `RateLimit` once no request remains.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let seconds = |text: &str| text.parse().ok().map(Duration::from_secs);
    if let Some(value) = text(headers, RETRY_AFTER.as_str()) {
        return seconds(value).or_else(|| httpdate::parse_http_date(value).ok()?.duration_since(now).ok());
    }
    let mut parameters = text(headers, "ratelimit")?.split(';').map(str::trim);
    let is_exhausted = parameters.clone().any(|parameter| parameter == "r=0");
    parameters.find_map(|parameter| seconds(parameter.strip_prefix("t=")?)).filter(|_| is_exhausted)
}

/// `scheme://host[:port]` of an HTTP address.
fn origin(uri: &Uri) -> Option<String> {
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    let port = uri.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{scheme}://{}{port}", uri.host()?.to_lowercase()))
}

/// Resolves a `Location` header against the request for `path` on `origin`.
fn resolve(origin: &str, path: &str, location: &str) -> String {
    let up_to = |text: &str, last: char| text.trim_end_matches(|character| character != last).to_owned();
    match location.split_once('/') {
        Some((scheme, _)) if scheme.ends_with(':') => location.to_owned(),
        Some(("", rest)) if rest.starts_with('/') => {
            format!("{}:{location}", origin.split(':').next().unwrap_or(origin))
        }
        Some(("", _)) => format!("{origin}{location}"),
        _ => format!("{origin}{}{location}", up_to(path, '/')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_are_resolved_against_the_request() {
        let resolved = |location| resolve("https://hub.test:8", "/a/b", location);
        assert_eq!(resolved("http://store.test/c?d=/e"), "http://store.test/c?d=/e");
        assert_eq!(resolved("//store.test/c"), "https://store.test/c");
        assert_eq!(resolved("/c?d=http://e"), "https://hub.test:8/c?d=http://e");
        assert_eq!(resolved("c/d"), "https://hub.test:8/a/c/d");
    }

    #[test]
    fn a_wait_is_read_as_seconds_as_a_date_or_from_the_rate_limit() {
        for (name, value, seconds) in [
            ("retry-after", "7", Some(7)),
            ("retry-after", "Thu, 01 Jan 1970 00:02:00 GMT", Some(20)),
            ("retry-after", "Thu, 01 Jan 1970 00:01:00 GMT", None),
            ("retry-after", "soon", None),
            ("ratelimit", "\"api\";r=0;t=55", Some(55)),
            ("ratelimit", "\"api\";r=499;t=55", None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), HeaderValue::from_static(value))]);
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(100);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{name}: {value}");
        }
    }

    #[test]
    fn an_origin_is_the_scheme_host_and_port() {
        let origin = |url: &str| origin(&url.parse().unwrap());
        assert_eq!(origin("https://hub.test@Store.test:8/a").unwrap(), "https://store.test:8");
        assert_eq!(origin("ftp://hub.test/a"), None);
        assert_eq!(origin("hub.test"), None);
    }
}
