//! Who sends what to whom. Each schedule talks to about log₂ n peers, and combines values in an order that
//! depends on the ranks alone, so floating-point results do not change with timing.

use weft_rdm::reduce::Reduction;

use super::wire::Wire;

/// The powers of two below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().trailing_zeros()).map(|bit| 1 << bit)
}

/// One member's place in a binomial tree. The subtree of position `p` is the positions from `p` on.
struct Tree {
    size: usize,
    root: usize,
    position: usize,
}

impl Tree {
    fn new(wire: &Wire, root: usize) -> Tree {
        Tree {
            size: wire.size,
            root,
            position: (wire.rank + wire.size - root) % wire.size,
        }
    }

    fn rank(&self, position: usize) -> usize {
        (position + self.root) % self.size
    }

    /// How many members the subtree at `position` has.
    fn span(&self, position: usize) -> usize {
        if position == 0 {
            self.size
        } else {
            (1 << position.trailing_zeros()).min(self.size - position)
        }
    }

    fn parent(&self) -> Option<usize> {
        (self.position > 0).then(|| self.rank(self.position & (self.position - 1)))
    }

    /// Each child's rank, and its subtree as a range of ours. The smallest comes first.
    fn children(&self) -> impl DoubleEndedIterator<Item = (usize, std::ops::Range<usize>)> {
        doublings(self.span(self.position)).map(|step| {
            (
                self.rank(self.position + step),
                step..step + self.span(self.position + step),
            )
        })
    }
}

/// Folds `higher`, which comes from higher ranks, into `lower`. A barrier has no reduction.
fn combine(reduction: Option<Reduction>, mut lower: Vec<u8>, higher: &[u8]) -> Vec<u8> {
    if let Some(reduction) = reduction {
        reduction.combine(&mut lower, higher, &[]);
    }
    lower
}

pub async fn broadcast(wire: &Wire, root: usize, mut data: Vec<u8>, len: usize) -> Vec<u8> {
    let tree = Tree::new(wire, root);
    if let Some(parent) = tree.parent() {
        data = wire.receive(parent, len).await;
    }
    for (child, _) in tree.children().rev() {
        wire.send(child, data.clone());
    }
    data
}

pub async fn reduce(
    wire: &Wire,
    root: usize,
    mut data: Vec<u8>,
    reduction: Option<Reduction>,
) -> Vec<u8> {
    let tree = Tree::new(wire, root);
    let parts: Vec<_> = tree
        .children()
        .map(|(child, _)| wire.receive(child, data.len()))
        .collect();
    for part in parts {
        data = combine(reduction, data, &part.await);
    }
    if let Some(parent) = tree.parent() {
        wire.send(parent, std::mem::take(&mut data));
    }
    data
}

/// Recursive doubling. Ranks past the largest power of two hand their part to a partner and wait.
pub async fn allreduce(wire: &Wire, mut data: Vec<u8>, reduction: Option<Reduction>) -> Vec<u8> {
    let (rank, len, core) = (wire.rank, data.len(), 1 << wire.size.ilog2());
    if rank >= core {
        wire.send(rank - core, data);
        return wire.receive(rank - core, len).await;
    }
    let guest = Some(rank + core).filter(|guest| *guest < wire.size);
    if let Some(guest) = guest {
        data = combine(reduction, data, &wire.receive(guest, len).await);
    }
    for partner in doublings(core).map(|bit| rank ^ bit) {
        wire.send(partner, data.clone());
        let theirs = wire.receive(partner, len).await;
        data = if rank < partner {
            combine(reduction, data, &theirs)
        } else {
            combine(reduction, theirs, &data)
        };
    }
    if let Some(guest) = guest {
        wire.send(guest, data.clone());
    }
    data
}

pub async fn gather(wire: &Wire, root: usize, mut data: Vec<u8>) -> Vec<u8> {
    let (tree, block) = (Tree::new(wire, root), data.len());
    let parts: Vec<_> = tree
        .children()
        .map(|(child, range)| wire.receive(child, range.len() * block))
        .collect();
    for part in parts {
        data.extend(part.await);
    }
    match tree.parent() {
        Some(parent) => wire.send(parent, std::mem::take(&mut data)),
        None => data.rotate_right(root * block),
    }
    data
}

pub async fn scatter(wire: &Wire, root: usize, mut data: Vec<u8>, block: usize) -> Vec<u8> {
    let tree = Tree::new(wire, root);
    match tree.parent() {
        Some(parent) => data = wire.receive(parent, tree.span(tree.position) * block).await,
        None => data.rotate_left(root * block),
    }
    for (child, range) in tree.children().rev() {
        wire.send(child, data.split_off(range.start * block));
    }
    data
}

/// Bruck's algorithm: what each rank holds doubles in every round.
pub async fn allgather(wire: &Wire, mut data: Vec<u8>) -> Vec<u8> {
    let (rank, size, block) = (wire.rank, wire.size, data.len());
    for step in doublings(size) {
        let len = step.min(size - step) * block;
        wire.send((rank + size - step) % size, data[..len].into());
        data.extend(wire.receive((rank + step) % size, len).await);
    }
    data.rotate_right(rank * block);
    data
}

/// Bruck's algorithm: a block that must go `d` ranks up moves in the rounds of the bits of `d`.
pub async fn alltoall(wire: &Wire, mut data: Vec<u8>) -> Vec<u8> {
    let (rank, size, block) = (wire.rank, wire.size, data.len() / wire.size);
    let place = |distance: usize| distance * block..(distance + 1) * block;
    data.rotate_left(rank * block);
    for step in doublings(size) {
        let moving = || (0..size).filter(move |distance| distance & step != 0);
        let leaving: Vec<_> = moving().map(|distance| &data[place(distance)]).collect();
        let len = leaving.len() * block;
        wire.send((rank + step) % size, leaving.concat());
        let arrived = wire.receive((rank + size - step) % size, len).await;
        for (at, distance) in moving().enumerate() {
            data[place(distance)].copy_from_slice(&arrived[place(at)]);
        }
    }
    (0..size)
        .map(|source| &data[place((rank + size - source) % size)])
        .collect::<Vec<_>>()
        .concat()
}
