"""Plots a model's embeddings by speaker."""

import numpy as np

from ...search_spaces.formatting import format_count
from ..document import RenderedFigure
from ..formatting import quote_name
from ..results import Arm
from .style import POINTS, add_legend, create_figure, get_series_style, render_figure

MAX_SPEAKERS = 10
MAX_CLIPS_PER_SPEAKER = 20
MIN_CLIPS = 6


def plot_speaker_embeddings(arms: list[Arm]) -> RenderedFigure | None:
    """Plot a t-SNE of the embeddings of the first of `arms` that has any."""
    arm = next((arm for arm in arms if arm.embeddings is not None), None)
    if arm is None or arm.embeddings is None:
        return None
    tokens = arm.embeddings.loc[[np.isfinite(v).all() for v in arm.embeddings["vector"]]]
    speakers = list(tokens["speaker"].value_counts().index[:MAX_SPEAKERS])
    tokens = (
        tokens.loc[tokens["speaker"].isin(speakers)].groupby("speaker").head(MAX_CLIPS_PER_SPEAKER)
    )
    vectors = np.array(list(tokens["vector"]))
    if len(speakers) < 2 or len(vectors) < MIN_CLIPS or not np.ptp(vectors, axis=0).any():
        return None

    from sklearn.manifold import TSNE  # slow to import, and most recipes have no embeddings

    perplexity = min(15, len(vectors) // 3)
    # At this size the exact method is faster, and starts no threads.
    tsne = TSNE(perplexity=perplexity, max_iter=500, method="exact", random_state=0)
    points = np.asarray(tsne.fit_transform(vectors))
    figure, (axes,) = create_figure(height=2.8)
    styles = [(str(s), get_series_style(n) | POINTS) for n, s in enumerate(speakers)]
    for speaker, (_, style) in zip(speakers, styles, strict=True):
        axes.plot(*points[tokens["speaker"].to_numpy() == speaker].T, **style)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(True)
    add_legend(figure, styles)
    caption = (
        f"A t-SNE (perplexity {perplexity}) of the global audio token of {quote_name(arm.name)}, "
        "for"
        f" {format_count(len(vectors), 'clip')} of {format_count(len(speakers), 'speaker')}. "
        "Distances"
        " between clusters carry no meaning."
    )
    return render_figure(figure, "speaker_tokens", "Tokens by speaker", caption)
