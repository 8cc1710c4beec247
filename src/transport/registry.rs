//! The transports of one rank, each started when it is first needed.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;

use super::interface::{Resources, Transport};
use crate::bootstrap::PeerInfo;
use crate::config::Config;
use crate::error::{Error, Result};

/// A transport's entry in the list of all transports.
pub(crate) struct Registration {
    reaches: fn(&PeerInfo, &PeerInfo, &Config) -> bool,
    get: fn(&Transports) -> Result<Rc<dyn Transport>>,
}

impl Registration {
    pub const fn of<T: Transport>() -> Registration {
        Registration { reaches: T::reaches, get: |transports| Ok(transports.get::<T>()?) }
    }
}

pub(crate) struct Transports {
    pub resources: Resources,
    registered: &'static [Registration],
    pub(super) started: RefCell<Vec<Rc<dyn Transport>>>,
}

impl Transports {
    pub fn new(resources: Resources, registered: &'static [Registration]) -> Transports {
        Transports { resources, registered, started: RefCell::default() }
    }

    /// This rank's transport of that type, which is started if it has not been.
    fn get<T: Transport>(&self) -> Result<Rc<T>> {
        let mut started = self.started.borrow_mut();
        if let Some(found) =
            started.iter().find_map(|it| (it.clone() as Rc<dyn Any>).downcast().ok())
        {
            return Ok(found);
        }
        let transport = T::start(&self.resources)?;
        started.push(transport.clone());
        Ok(transport)
    }

    /// The first registered transport that reaches `peer`.
    pub fn towards(&self, peer: &PeerInfo) -> Result<Rc<dyn Transport>> {
        let Resources { config, info, .. } = &self.resources;
        let found = self.registered.iter().find(|it| (it.reaches)(&info.borrow(), peer, config));
        let unreachable =
            || Error::system("connecting", format_args!("no transport reaches rank {}", peer.rank));
        (found.ok_or_else(unreachable)?.get)(self)
    }
}
