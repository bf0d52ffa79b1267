"""`/console`: one static page, which holds no data. It calls the other routes with the key that its user types."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

# They are joined into one script, so they share one scope. A file's top level may use only the files before it.
_SCRIPTS = (
    "dom", "address", "api", "controls", "metrics", "plots",
    "overview", "adapters", "canary", "rollout", "keys", "tenants", "usage", "playground",
    "views", "watch", "main",
)  # fmt: skip


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@cache
def _assembled() -> tuple[str, str]:
    """Returns the page and its content security policy, which allows only its own script and only this server."""
    folder = files(__package__) / "page"
    html = (folder / "index.html").read_text("utf-8")
    style = (folder / "style.css").read_text("utf-8")
    script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    policy = f"default-src 'none'; script-src {_csp_hash(script)}; style-src {_csp_hash(style)}; connect-src 'self'; "
    policy += "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    return html.replace("/* style */", style).replace("/* script */", script), policy


def page(status: int = 200, challenge: str | None = None) -> Response:
    html, policy = _assembled()
    headers = {"content-security-policy": policy, "cache-control": "no-store", "referrer-policy": "no-referrer"}
    return HTMLResponse(html, status, headers | ({"www-authenticate": challenge} if challenge else {}))


async def console(_: Request) -> Response:
    return page()


async def to_console(_: Request) -> Response:
    """Redirects `/`. The location is relative, so that it holds under a proxy's prefix."""
    return RedirectResponse("console")
