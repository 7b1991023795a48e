//! Defends a loopback server that has no token against cross-site requests (CSRF), DNS rebinding and proxied clients.
//!
//! A loopback address keeps other machines out, but not web pages in a local browser or the clients of a local proxy.
//! A page can post to loopback, and by pointing its own domain at 127.0.0.1 (DNS rebinding) it can also read the
//! answers. Both show in headers that a page cannot set.

use std::net::IpAddr;

use super::api_error::{Result, require};
use crate::error::ensure;

/// The prefixes of the names of headers that proxies add.
const PROXY_HEADERS: [&str; 9] = [
    "forwarded",
    "via",
    "x-forwarded-",
    "x-original-",
    "x-real-ip",
    "x-client-ip",
    "x-envoy-",
    "true-client-ip",
    "cf-connecting-ip",
];

/// The headers that say where a call comes from.
pub struct RequestOrigin<'a> {
    /// The host in the request's target, which in HTTP/2 is `:authority`.
    pub authority: Option<&'a [u8]>,
    pub host: Option<&'a [u8]>,
    pub origin: Option<&'a [u8]>,
    /// `Sec-Fetch-Site`. Browsers send no `Origin` for an image or a script, but they do send this.
    pub fetch_site: Option<&'a [u8]>,
}

impl RequestOrigin<'_> {
    /// Refuses a call that was addressed to, or made by, a site that is neither this machine nor among `allowed`.
    pub fn check(&self, allowed: &[String]) -> Result<()> {
        let is_known = |value: &[u8]| {
            let name = host_name(value);
            is_local(name) || allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
        };
        for (header, value) in [("Host", self.authority), ("Host", self.host), ("Origin", self.origin)] {
            require!(
                value.is_none_or(is_known),
                Forbidden,
                "the {header} \"{}\" is not this machine; to answer proxies and web pages by that name, the server \
                 needs a token or --allow-host",
                value.unwrap_or_default().escape_ascii()
            );
        }
        let is_other_site = self.origin.is_none() && self.fetch_site == Some(b"cross-site");
        require!(!is_other_site, Forbidden, "without a token, other sites' web pages may not call the server");
        Ok(())
    }

    /// Tells whether a call to a loopback address came through a proxy. `header_names` must be in lower case.
    pub fn is_proxied(&self, mut header_names: &mut dyn Iterator<Item = &str>) -> bool {
        let has_other_name = self.authority.into_iter().chain(self.host).any(|host| !is_local(host_name(host)));
        has_other_name || (&mut header_names).any(|name| PROXY_HEADERS.iter().any(|prefix| name.starts_with(prefix)))
    }
}

/// Extracts the host from a name that the user allows, which may have been written with a scheme and a port.
pub fn allowed_name(text: &str) -> crate::Result<String> {
    let name = if text.parse::<IpAddr>().is_ok() { text } else { host_name(text.trim_end_matches('/').as_bytes()) };
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let is_valid = !name.is_empty() && (is_name || name.parse::<IpAddr>().is_ok());
    ensure!(is_valid, InvalidInput, "{text:?} is not a host's name; give each name whole, as in models.example.com");
    Ok(name.into())
}

/// The host in `scheme://host:port`, where the scheme and the port are optional. Empty if the value is malformed.
fn host_name(value: &[u8]) -> &str {
    let text = str::from_utf8(value).unwrap_or_default();
    let authority = text.split_once("://").map_or(text, |(_, authority)| authority);
    let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
    let host = authority.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(authority, |(host, _)| host);
    let ipv6 = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    ipv6.unwrap_or(host.strip_suffix('.').unwrap_or(host))
}

/// `0.0.0.0` counts as local because many clients are configured with it. Names under `localhost` count because no DNS
/// server can answer for them.
fn is_local(name: &str) -> bool {
    match name.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => name.rsplit('.').next().is_some_and(|domain| domain.eq_ignore_ascii_case("localhost")),
    }
}
