//! How far each route has got with each partition. All routes share this, since storage must keep what any
//! of them is owed, and a report must not wait for a route that is busy.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use dormouse_base::Offset;
use dormouse_node::{Partition, Topic};
use uuid::Uuid;

use crate::position::Kept;
use crate::settings::RouteSettings;

/// One route's progress in one partition.
#[derive(Default)]
pub struct Progress {
    pub owed_from: Cell<Offset>,
    pub kept: Cell<Option<Kept>>,
    pub marked_batches: Cell<u64>,
    pub trouble: RefCell<Option<String>>,
}

/// A partition's progress on each route, or `None` for a route that does not carry it.
#[derive(Clone)]
pub struct Claims(Rc<[Option<Progress>]>);

impl Claims {
    pub fn of(&self, route: usize) -> Option<&Progress> {
        self.0[route].as_ref()
    }

    /// Lets storage delete what no route needs.
    pub fn pin(&self, partition: &Partition) {
        let needed = |it: &Progress| {
            it.kept.get().map_or(it.owed_from.get(), |kept| it.owed_from.get().min(Offset(kept.from)))
        };
        match self.0.iter().flatten().map(needed).min() {
            Some(offset) => partition.set_mirrored(offset),
            None => partition.set_unmirrored(),
        }
    }
}

#[derive(Default)]
pub struct Board(RefCell<BTreeMap<(Uuid, i32), Claims>>);

impl Board {
    /// A route is owed the whole partition until it says otherwise.
    pub fn claims<'a>(
        &self,
        routes: impl Iterator<Item = &'a RouteSettings>,
        topic: &Topic,
        index: i32,
    ) -> Claims {
        let new =
            || Claims(routes.map(|route| route.carries(topic.name()).then(Progress::default)).collect());
        self.0.borrow_mut().entry((topic.id(), index)).or_insert_with(new).clone()
    }

    pub fn retain_topics(&self, is_live: impl Fn(&Uuid) -> bool) {
        self.0.borrow_mut().retain(|(topic, _), _| is_live(topic));
    }
}
