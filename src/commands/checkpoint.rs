//! `belay checkpoint` and `belay stop`.

use belay_supervisor::{Request, ask};
use serde_json::json;

use super::{Outcome, Target};

pub fn run(target: &Target, request: Request) -> Outcome {
    let directory = target.find()?;
    let epoch = ask(&directory, request.clone())?;
    let line = match request {
        Request::Move { from } => format!("left {from} at checkpoint {epoch}"),
        Request::Checkpoint => format!("checkpoint {epoch} saved"),
        Request::Stop => {
            format!("stopped at checkpoint {epoch}; go on with `belay resume {}`", directory.name())
        }
    };
    target.format.print(&json!({ "checkpoint": epoch }), |_| vec![line])
}
