//! The server as one listener or mount sees it: the shared state, and that address's authentication and authorisation.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use subtle::ConstantTimeEq;

use super::access::RequestOrigin;
use super::api_error::{Result, require};
use super::state::{ServerOptions, ServerState};

/// The server as it is reached through one listener or one mount. The access rules depend on the address, so each has its
/// own. Everything else is the [`ServerState`] that this dereferences to.
#[derive(Clone)]
pub struct EntryPoint {
    state: Arc<ServerState>,
    allows_model_control: bool,
    /// True if there is no token, so that only a loopback address protects the server.
    trusts_loopback: bool,
    /// True if the application's own server owns the connections and the threads.
    pub is_mounted: bool,
}

impl EntryPoint {
    /// A mount has no `address`, because we cannot know who can reach it.
    pub fn new(state: &Arc<ServerState>, address: Option<SocketAddr>) -> Self {
        let ServerOptions { token, model_control, .. } = &state.options;
        let is_loopback = address.is_some_and(|address| address.ip().to_canonical().is_loopback());
        Self {
            state: state.clone(),
            allows_model_control: model_control.unwrap_or(is_loopback || token.is_some()),
            trusts_loopback: is_loopback && token.is_none(),
            is_mounted: address.is_none(),
        }
    }

    pub fn check_origin(&self, origin: &RequestOrigin) -> Result<()> {
        if self.trusts_loopback { origin.check(&self.options.allowed_hosts) } else { Ok(()) }
    }

    /// Compares the token that a request came with to the server's, in constant time.
    pub fn check_token(&self, given: Option<&[u8]>) -> Result<()> {
        let Some(token) = &self.options.token else { return Ok(()) };
        require!(given.is_some(), Unauthorized, "this server needs the header \"Authorization: Bearer TOKEN\"");
        require!(bool::from(token.as_bytes().ct_eq(given.unwrap_or_default())), Unauthorized, "the token is wrong");
        Ok(())
    }

    /// Checks that a request may load or unload a model.
    pub fn check_model_control(
        &self,
        origin: &RequestOrigin,
        header_names: &mut dyn Iterator<Item = &str>,
    ) -> Result<()> {
        require!(
            self.allows_model_control,
            Forbidden,
            "loading and unloading are off on this address; the server needs a token, or model control turned on"
        );
        let is_web_page = origin.origin.is_some() && self.options.token.is_none();
        require!(!is_web_page, Forbidden, "without a token, web pages may not load or unload models");
        let is_only_for_local_clients = self.trusts_loopback && self.options.model_control.is_none();
        require!(
            !(is_only_for_local_clients && origin.is_proxied(header_names)),
            Forbidden,
            "this call came through a proxy; to load or unload, the server needs a token, or model control turned on"
        );
        Ok(())
    }
}

impl Deref for EntryPoint {
    type Target = ServerState;

    fn deref(&self) -> &ServerState {
        &self.state
    }
}

/// The part of an `Authorization` header that follows `scheme`, such as the token after `Bearer`.
pub fn credentials<'a>(header: &'a [u8], scheme: &str) -> Option<&'a [u8]> {
    let (name, rest) = header.split_at_checked(scheme.len())?;
    (name.eq_ignore_ascii_case(scheme.as_bytes()) && rest.starts_with(b" ")).then(|| rest.trim_ascii())
}
