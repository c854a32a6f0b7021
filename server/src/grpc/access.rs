//! Which client a token belongs to, and how many calls that client may have open.

use std::{
    num::NonZero,
    path::PathBuf,
    sync::{Arc, RwLock},
};

use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::{call_limit::Allowance, rotating::Rotating};
use crate::client::Client;

/// Who may call.
#[derive(Clone, Debug)]
pub struct Clients {
    /// Its tokens open every dataset.
    pub token_file: Option<PathBuf>,
    pub named: Vec<ClientConfig>,
    /// Over all of them.
    pub max_calls: u32,
}

#[derive(Clone, Debug)]
pub struct ClientConfig {
    pub name: String,
    pub token_file: PathBuf,
    /// Globs of the names of those that it may read.
    pub datasets: Vec<String>,
    /// By default, an equal part of what the others leave.
    pub max_calls: Option<u32>,
    pub weight: NonZero<u32>,
}

/// The digests of the valid tokens. Comparing those takes the same time whatever the lengths.
struct Tokens(Rotating<Vec<[u8; 32]>>);

impl Tokens {
    fn new(file: PathBuf) -> Result<Self, String> {
        let parse = |files: &[Vec<u8>]| {
            let tokens = shardfeed_proto::token::parse(&files[0])?;
            Ok(tokens.iter().map(|token| Sha256::digest(token).into()).collect())
        };
        Rotating::new(vec![file], parse).map(Self)
    }

    fn contain(&self, digest: &[u8]) -> bool {
        self.0.get().iter().fold(Choice::from(0), |any, own| any | own.ct_eq(digest)).into()
    }
}

/// A client, as a call that it makes carries it.
#[derive(Clone)]
pub struct Admission {
    pub client: Arc<Client>,
    pub allowance: Allowance,
    /// How many clients there are.
    pub among: usize,
}

/// With no tokens, there is one member, and anybody is that.
type Members = Vec<(Option<Tokens>, Admission)>;

pub struct Access(RwLock<Arc<Members>>);

impl Access {
    pub fn new(clients: Clients) -> Result<Self, String> {
        Ok(Self(RwLock::new(members(clients, &[])?.into())))
    }

    /// Calls that are open go on, and still count.
    pub fn replace(&self, clients: Clients) -> Result<(), String> {
        let members = members(clients, &self.members())?;
        // Whether an address may be listened on was decided by this.
        if members[0].0.is_none() && self.needs_token() {
            return Err("it has no tokens any more, which would open the server to anybody".into());
        }
        *self.0.write().unwrap() = members.into();
        Ok(())
    }

    fn members(&self) -> Arc<Members> {
        self.0.read().unwrap().clone()
    }

    pub fn needs_token(&self) -> bool {
        self.members()[0].0.is_some()
    }

    /// By the value of a call's `authorization` header.
    pub fn admit(&self, header: Option<&[u8]>) -> Result<Admission, &'static str> {
        let members = self.members();
        if let [(None, anybody)] = &members[..] {
            return Ok(anybody.clone());
        }
        let parts = header.and_then(|header| header.split_at_checked("Bearer ".len()));
        let (_, token) = parts
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "))
            .ok_or("it needs a token; pass token, or set SHARDFEED_TOKEN")?;
        match &owners(&members, &Sha256::digest(token.trim_ascii()))[..] {
            [] => Err("the token is wrong, or no longer valid"),
            [owner] => Ok((*owner).clone()),
            _ => Err("the token belongs to several clients, so it is valid for none"),
        }
    }
}

fn owners<'a>(members: &'a Members, digest: &[u8]) -> Vec<&'a Admission> {
    let has_it = |tokens: &Option<Tokens>| tokens.as_ref().is_some_and(|it| it.contain(digest));
    members.iter().filter(|(tokens, _)| has_it(tokens)).map(|(_, owner)| owner).collect()
}

fn members(
    Clients { token_file, named, max_calls }: Clients,
    earlier: &[(Option<Tokens>, Admission)],
) -> Result<Members, String> {
    let mut all = Vec::new();
    if token_file.is_some() || named.is_empty() {
        all.push((token_file.map(Tokens::new).transpose()?, Client::default(), None));
    }
    for ClientConfig { name, token_file, datasets, max_calls, weight } in named {
        let of_client = |error| format!("client {name:?}: {error}");
        let tokens = Tokens::new(token_file).map_err(of_client)?;
        let client = Client::new(&name, weight, &datasets).map_err(of_client)?;
        all.push((Some(tokens), client, max_calls));
    }
    let given: u64 = all.iter().filter_map(|(.., calls)| calls.map(u64::from)).sum();
    let others = all.iter().filter(|(.., calls)| calls.is_none()).count() as u64;
    if given + others > max_calls.into() {
        return Err(format!(
            "the clients need {} calls together, and the server's max_calls is {max_calls}",
            given + others
        ));
    }
    let (among, part) = (all.len(), (u64::from(max_calls) - given) / others.max(1));
    let admit = |(tokens, client, calls): (_, Client, Option<u32>)| {
        let before = earlier.iter().map(|(_, it)| it).find(|it| it.client.name == client.name);
        let limit = calls.map_or(part, u64::from) as usize;
        let allowance = Allowance::new(limit, before.map(|it| &it.allowance));
        (tokens, Admission { client: client.into(), allowance, among })
    };
    let members: Members = all.into_iter().map(admit).collect();
    check_distinct(&members)?;
    Ok(members)
}

fn check_distinct(members: &Members) -> Result<(), String> {
    let name = |owner: &Admission| match &owner.client.name[..] {
        "" => "token_file".to_owned(),
        name => format!("client {name:?}"),
    };
    for tokens in members.iter().filter_map(|(tokens, _)| tokens.as_ref()) {
        for digest in tokens.0.get().iter() {
            if let [one, other, ..] = owners(members, digest)[..] {
                let (one, other) = (name(one), name(other));
                return Err(format!("{one} and {other} have a token in common; give each its own"));
            }
        }
    }
    Ok(())
}
