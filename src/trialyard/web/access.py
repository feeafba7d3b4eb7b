"""Whom a server lets in. `patches/manager/access.js` holds NNI's manager to the same rule."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOCAL = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
# These keep another site from framing a response, or from loading it as a script or an image.
_HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Guard:
    """Refuses other sites' pages. It asks for the token, or without one for a local `Host`."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app, self._token, self._cookie = app, token, f"trialyard-token-{port}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if self._is_token(request.query_params.get("token")):
                    cookie = f"{self._cookie}={self._token}; Path=/; HttpOnly; SameSite=Lax"
                    headers.append("Set-Cookie", cookie)
            await send(message)

        refusal = self._refusal(request)
        app = PlainTextResponse(f"{refusal[1]}\n", refusal[0]) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> tuple[int, str] | None:
        if _is_from_another_site(request):
            return 403, "Refused: the request comes from a page of another site."
        if not self._token:  # any other name may be a site's own, pointed at this machine
            is_local = _LOCAL.fullmatch(request.headers.get("host", ""))
            advice = "Refused: use localhost, or start with TRIALYARD_HOST."
            return None if is_local else (403, advice)
        header = re.sub(r"(?i)^(token|bearer) ", "", request.headers.get("authorization", ""))
        given = (request.query_params.get("token"), request.cookies.get(self._cookie), header)
        if any(map(self._is_token, given)):
            return None
        return 401, "A token is required. Open the address that the command printed."

    def _is_token(self, text: str | None) -> bool:
        given = (text or "").encode(errors="replace")
        return bool(given) and secrets.compare_digest(given, self._token.encode())


def _is_from_another_site(request: HTTPConnection) -> bool:
    """A link that a person follows does not count."""
    headers = request.headers
    if "origin" in headers:
        return headers["origin"].partition("://")[2].lower() != headers.get("host", "?").lower()
    is_link = request.scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link
