"""Gives every response an `X-Request-Id`: the client's own, or else the completion's id, or else a new one.

It also adds the header that names the request's ignored fields.
"""

import re
import uuid

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polyrank.server.fields import IGNORED_HEADER, ignored_header
from polyrank.server.schemas import REQUEST_ID
from polyrank.server.wire import is_anthropic

HEADER = "x-request-id"


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        state = request.state
        given = request.headers.get(HEADER, "")
        state.request_id = given if re.fullmatch(REQUEST_ID, given) else None
        state.own_id = None
        state.ignored_fields = ()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers[HEADER] = state.request_id or state.own_id or uuid.uuid4().hex
                if is_anthropic(scope["path"]):
                    headers["request-id"] = headers[HEADER]
                if state.ignored_fields:
                    headers[IGNORED_HEADER] = ignored_header(state.ignored_fields)
            await send(message)

        return await self._app(scope, receive, send_with_id)
