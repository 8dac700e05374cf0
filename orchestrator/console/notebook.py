"""Shows rich's renderables in a Jupyter notebook."""

import io
import threading
from collections.abc import Callable

from rich.console import Console, RenderableType

_WIDTH = 120
_REFRESH_SECONDS = 1.0
_HTML_FORMAT = '<pre style="white-space: pre; overflow-x: auto; line-height: normal">{code}</pre>'


def render_mime_bundle(renderable: RenderableType) -> dict[str, str]:
    console = Console(
        file=io.StringIO(), width=_WIDTH, record=True, force_jupyter=False, force_terminal=True
    )
    console.print(renderable)
    return {
        "text/plain": console.export_text(clear=False),
        "text/html": console.export_html(code_format=_HTML_FORMAT, inline_styles=True),
    }


class NotebookDisplay:
    """An output that a thread updates in place. Unlike rich's `Live`, it needs no ipywidgets."""

    def __init__(self, get_renderable: Callable[[], RenderableType]) -> None:
        self._get_renderable, self._stopping = get_renderable, threading.Event()
        self._thread = threading.Thread(target=self._update_periodically, daemon=True)

    def start(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._handle.display(render_mime_bundle(self._get_renderable()), raw=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._handle.update({"text/plain": ""}, raw=True)

    def _update_periodically(self) -> None:
        while not self._stopping.wait(_REFRESH_SECONDS):
            self._handle.update(render_mime_bundle(self._get_renderable()), raw=True)
