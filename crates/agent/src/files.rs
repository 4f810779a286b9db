//! The job's files: the agent's use of the journal.

use std::time::Duration;

use belay_control::node::Event;
use belay_control::{Epoch, Problem};

use crate::cannot;
use crate::node::Node;

impl Node<'_> {
    /// Returns the files to `epoch`, then goes on with `next` unless the launch has been called off.
    pub fn after_rollback(
        &mut self,
        epoch: Epoch,
        next: impl FnOnce(&mut Node<'_>) + Send + 'static,
    ) {
        let journal = self.journal.clone();
        self.work(move || journal.roll_back(epoch), move |node, outcome| {
            for kept in outcome.iter().flatten() {
                let (original, copy) = (kept.original.display(), kept.copy.display());
                node.tell(Event::Notice(Problem::new(format!(
                    "something other than the job changed {original}; before rolling it back, Belay kept a copy in {copy}"
                ))));
            }
            match outcome {
                _ if node.incarnation.is_none() => {}
                Ok(_) => next(node),
                Err(error) => node.unusable(epoch, cannot("roll the files back")(error), false),
            }
        });
    }

    /// Makes the files as they are now those of `epoch`, and answers the supervisor.
    pub fn cut_files(&mut self, epoch: Epoch) {
        let fail = move |node: &mut Node<'_>, error| {
            let problem = cannot("save the job's files")(error);
            node.tell(Event::NotSaved { rank: None, epoch, problem, passing: false });
        };
        match self.journal.cut(epoch) {
            Err(error) => fail(self, error),
            Ok(unsynced) => self.work(
                move || unsynced.sync(),
                move |node, outcome| match outcome {
                    Ok(()) => node.tell(Event::FilesSaved { epoch }),
                    Err(error) => fail(node, error),
                },
            ),
        }
    }

    pub fn forget_files(&mut self, before: Epoch) {
        let journal = self.journal.clone();
        self.work(
            move || journal.forget(before),
            |node, outcome| {
                if let Err(error) = outcome {
                    node.tell(Event::Notice(cannot("shorten the journal")(error)));
                }
            },
        );
    }

    pub fn extend_lease(&mut self, _until: Duration) {}
}
