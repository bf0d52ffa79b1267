"""The route that creates a response."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from polyrank.server.answering import answer
from polyrank.server.routes.responses.bodies import ResponsesBody
from polyrank.server.routes.responses.replies import ResponseWriter
from polyrank.server.wire import RESPONSES_PATH


async def create(request: Request) -> Response:
    return await answer(request, ResponsesBody, ResponseWriter)


ROUTES = [Route(RESPONSES_PATH, create, methods=["POST"])]
