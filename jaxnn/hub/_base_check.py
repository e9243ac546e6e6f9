"""An adapter only names its base. So the params that it leaves out must still be that base's."""

from collections.abc import Collection

import numpy as np

from jaxnn._core.paths import leaves_by_path
from jaxnn.hub import _sentences
from jaxnn.hub._checkpoint import Checkpoint
from jaxnn.hub._family import prefix_among, sites
from jaxnn.hub._loading import resolve_ties
from jaxnn.hub._pretrained import Pretrained


def refuse_another_base(pretrained: Pretrained, held: Collection[object]) -> None:
    """`held` has the path and the block of each array that the adapter holds itself."""
    origin = pretrained._origin
    mend = "Write the whole model with hub.save. For a further adapter, load that as its base."
    if origin.weights_at is None:
        raise ValueError(f"the model was drawn afresh, so an adapter has no base to name. {mend}")
    arrays = leaves_by_path({"params": pretrained.params, "state": pretrained.state})
    with Checkpoint(origin.weights_at) as tensors:
        for folder in ["", *_sentences.weight_folders(origin.files)]:
            tensors.add_model(folder)
        prefix = prefix_among(origin.family, list(tensors.unused))
        resolve_ties(tensors, pretrained._complete, origin.family, prefix)
        for site in sites(pretrained.model, origin.names(pretrained.config), prefix):
            if (site.path, site.block) in held:
                continue
            ours = np.asarray(arrays[site.path][site.block])
            theirs = np.empty_like(ours)
            fits = site.tensor in tensors and (
                site.stored.read or tensors.shape(site.tensor) == site.tensor_shape
            )
            if fits:
                tensors.fill(theirs, site._replace(block=()))
            if not fits or not np.array_equal(ours, theirs, equal_nan=True):
                raise ValueError(
                    f"{site.path} is no longer as in {origin.source}, so the adapter would give "
                    "other outputs on that base. It may have had an earlier adapter merged, or "
                    f"weight decay without parts.trainable. {mend}"
                )
