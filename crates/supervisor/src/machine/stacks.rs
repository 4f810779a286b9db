//! The ranks' last stacks, with equal ones shown once.

use belay_control::Rank;

/// Each stack, and the ranks that have it.
#[derive(Debug, Default)]
pub struct Stacks(pub Vec<(Vec<String>, Vec<Rank>)>);

impl Stacks {
    /// The rarest stack comes first, as the likeliest culprit.
    pub fn merged(self) -> Option<String> {
        let mut classes = self.0;
        classes.iter_mut().for_each(|(_, ranks)| ranks.sort_unstable());
        classes.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
        let mut text = String::from("where the ranks were, outermost call first:");
        for (frames, ranks) in &classes {
            let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
            text += &format!("\n  {noun} {}:", fold(ranks));
            text.extend(frames.iter().map(|frame| format!("\n    {frame}")));
        }
        (!classes.is_empty()).then_some(text)
    }
}

/// Sorted ranks as `0-2,5`.
fn fold(ranks: &[Rank]) -> String {
    let runs = ranks.chunk_by(|low, high| low + 1 == *high).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
