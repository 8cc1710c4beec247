//! [`Parameter`]: a tensor of a model, and its placement on each axis of a mesh.

/// One tensor of a model. Calls name it by its place in the list that was registered.
///
/// # Placements
/// On a [`Mesh`](super::Mesh) a parameter is replicated along every axis, except those that these
/// methods name. Its shape is always that of the whole tensor. Two axes may divide one dimension:
/// the one that is named later divides each part of the earlier one.
///
/// ```
/// # use unisono::train::Parameter;
/// // Nine heads of 64 rows each, in the first of the stages.
/// let queries = Parameter::new("queries", [576, 576])
///     .only_on("pipeline", [0])
///     .divided_in_units("tensor", 0, 64)
///     .divided("shard", 0);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    /// The name of an axis with the placement along it, in the order in which they were given.
    pub(super) placements: Vec<(String, Placement)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    Divided { dimension: usize, division: Division },
    OnlyOn(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Division {
    /// As evenly as is possible in multiples of this length.
    Units(usize),
    Lengths(Vec<usize>),
    /// As `Units(1)`, where a part's gradient is a sum over the losses of all ranks of the axis.
    Experts,
}

impl Parameter {
    /// Ranks compare the name and the shape, and errors show them.
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Parameter {
        Parameter { name: name.into(), shape: shape.into(), placements: Vec::new() }
    }

    /// Divides `dimension` among the ranks along `axis`. If the parts cannot be equal, the last ones
    /// are one longer. Parts may be empty.
    #[must_use]
    pub fn divided(self, axis: &str, dimension: usize) -> Parameter {
        self.divided_in_units(axis, dimension, 1)
    }

    /// As [`divided`](Self::divided), in multiples of `unit`, such as the width of an attention head.
    #[must_use]
    pub fn divided_in_units(self, axis: &str, dimension: usize, unit: usize) -> Parameter {
        self.placed(axis, Placement::Divided { dimension, division: Division::Units(unit) })
    }

    /// As [`divided`](Self::divided), into parts of these lengths, one for each rank along `axis`.
    #[must_use]
    pub fn divided_into(
        self,
        axis: &str,
        dimension: usize,
        lengths: impl Into<Vec<usize>>,
    ) -> Parameter {
        let division = Division::Lengths(lengths.into());
        self.placed(axis, Placement::Divided { dimension, division })
    }

    /// As [`divided`](Self::divided), for a `dimension` that counts the experts of a mixture.
    ///
    /// The ranks along `axis` have different samples, and an expert serves them all. So its gradient
    /// is a sum over their losses, which averaging divides by their number.
    #[must_use]
    pub fn experts(self, axis: &str, dimension: usize) -> Parameter {
        self.placed(axis, Placement::Divided { dimension, division: Division::Experts })
    }

    /// Keeps the parameter only on the ranks at these `indices` along `axis`, such as a stage of a
    /// pipeline. With several indices it is a tied weight, and their gradients are added up.
    #[must_use]
    pub fn only_on(self, axis: &str, indices: impl IntoIterator<Item = usize>) -> Parameter {
        let mut indices = Vec::from_iter(indices);
        indices.sort_unstable();
        indices.dedup();
        self.placed(axis, Placement::OnlyOn(indices))
    }

    fn placed(mut self, axis: &str, placement: Placement) -> Parameter {
        self.placements.push((axis.into(), placement));
        self
    }

    /// The placement along `axis`, or `None` if the parameter is replicated along it.
    pub(super) fn placement(&self, axis: &str) -> Option<&Placement> {
        self.placements.iter().find(|it| it.0 == axis).map(|it| &it.1)
    }

    /// What ranks compare of parameter number `index`, whose elements are of type `element`.
    pub(super) fn describe(&self, index: usize, element: &str) -> String {
        let Parameter { name, shape, placements } = self;
        let placed = placements.iter().map(|(axis, it)| format!(", along {axis:?} {it:?}"));
        format!("parameter {index} as {name:?}, {shape:?} × {element}{}", String::from_iter(placed))
    }
}
