"""The service as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hetrl.api import page, routes
from hetrl.api.config import Settings
from hetrl.api.context import open_context
from hetrl.api.examples import EXAMPLES
from hetrl.api.metrics import Metrics
from hetrl.api.middleware import AccessControl, RequestLogging
from hetrl.api.problems import ApiError, as_api_error
from hetrl.api.request_body import BodyReader
from hetrl.api.store.database import Database
from hetrl.errors import HetRLError, InputError
from hetrl.spec.wording import field_path, relocated, show

_ROUTERS = (routes.router, routes.health_router, page.router)


class App(FastAPI):
    """The routes alone, which is enough to describe them. `create_app` makes one that serves."""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            title="HetRL",
            summary="Plans reinforcement learning of language models on mixed GPUs and uneven networks",
            version="1",
            docs_url=None,  # both pages would load their scripts from other sites
            redoc_url=None,
            redirect_slashes=False,
            generate_unique_id_function=lambda route: route.name,
            separate_input_output_schemas=False,  # a plan that was received can be sent back
            **options,
        )
        for router in _ROUTERS:
            self.include_router(router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Treat HEAD, which probes send and FastAPI refuses, as GET. uvicorn leaves out the body."""
        is_head = scope.get("method") == "HEAD"
        await super().__call__({**scope, "method": "GET"} if is_head else scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        schemas = description["components"]["schemas"]
        for name, example in EXAMPLES.items():
            schemas[name]["examples"] = [example]
        for key in ("prompt_tokens", "response_tokens"):  # pydantic does not know that a number will do
            lengths = {"$ref": "#/components/schemas/Lengths"}
            schemas["Workload"]["properties"][key] = {"anyOf": [{"type": "integer"}, lengths]}
        description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"token": []}, {}]  # a service on loopback may have no token
        return description


def create_app(settings: Settings, database: Database) -> App:
    metrics = Metrics()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with open_context(settings, database, metrics) as app.state.context:
            yield

    errors = (HetRLError, ApiError, HTTPException, RequestValidationError)
    app = App(lifespan=lifespan, exception_handlers=dict.fromkeys(errors, _handle_error))
    app.state.body_reader = BodyReader()
    app.add_middleware(AccessControl, settings.token)
    app.add_middleware(RequestLogging, metrics, settings.secrets)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _input_error(error)
    elif isinstance(error, HTTPException):  # only the router raises it
        path = request.scope["path"]
        detail = f"there is no {request.method} {show(path)}; /openapi.json lists the routes"
        allow = {"Allow": _allowed_methods(path) or "GET"} if error.status_code == 405 else None
        error = ApiError(error.status_code, detail, allow)
    return as_api_error(error).response()


def _input_error(error: RequestValidationError) -> InputError:
    first = error.errors()[0]
    field = field_path(*first["loc"][1:])  # without "body", "query" or "header"
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        return relocated(cause, field)
    if first["type"] == "missing":
        return InputError("missing; add it", field)
    return InputError(f"{show(first['input'])} is not valid ({first['msg']})", field)


def _allowed_methods(path: str) -> str:
    """Starlette would give only those of the first route that has the path."""
    every_route = (route for router in _ROUTERS for route in router.routes if isinstance(route, APIRoute))
    matching = (route for route in every_route if route.path_regex.match(path))
    return ", ".join(sorted(method for route in matching for method in route.methods or ()))
