"""The service as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hetrl.api.guard import Guard
from hetrl.api.metrics import Metrics
from hetrl.api.observer import Observer
from hetrl.api.page import routes as page
from hetrl.api.parts import Parts, running
from hetrl.api.problems import RefusalError, refusal_for
from hetrl.api.routes import operations, plans, runs, searches
from hetrl.api.schema import components
from hetrl.api.settings import Settings
from hetrl.api.store.database import Database
from hetrl.errors import HetRLError, InputError
from hetrl.spec.wording import show

_ROUTERS = (searches.router, plans.router, runs.router, operations.router, page.router)


class _Routes(FastAPI):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            title="HetRL",
            summary="Plans reinforcement learning of language models on mixed GPUs and uneven networks",
            version="1",
            docs_url=None,  # both pages would load their scripts from other sites
            redoc_url=None,
            redirect_slashes=False,
            generate_unique_id_function=lambda route: route.name,
            **options,
        )
        for router in _ROUTERS:
            self.include_router(router)

    def openapi(self) -> dict[str, Any]:
        # The empty choice is a service on loopback that has no token.
        return super().openapi() | {"components": components(), "security": [{"token": []}, {}]}


class Service(_Routes):
    parts: Parts

    def __init__(self, settings: Settings, database: Database) -> None:
        metrics = Metrics()

        @asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            async with running(settings, database, metrics) as self.parts:
                yield

        failures = (HetRLError, RefusalError, HTTPException, RequestValidationError)
        super().__init__(lifespan=lifespan, exception_handlers=dict.fromkeys(failures, _answer_failure))
        self.add_middleware(Guard, settings.token)
        self.add_middleware(Observer, metrics, settings.secrets)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI has no answer to HEAD, which probes send. uvicorn leaves out the body."""
        is_head = scope.get("method") == "HEAD"
        await super().__call__({**scope, "method": "GET"} if is_head else scope, receive, send)


def description() -> dict[str, Any]:
    """In OpenAPI."""
    return _Routes().openapi()


async def _answer_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        mistake = error.errors()[0]
        error = InputError(
            f"{show(mistake['input'])} is not valid ({mistake['msg']})", str(mistake["loc"][-1])
        )
    elif isinstance(error, HTTPException):  # only the router raises it
        detail = f"there is no {request.method} {show(request.scope['path'])}; /openapi.json lists the routes"
        allowed = {"Allow": _methods(request.scope["path"]) or "GET"} if error.status_code == 405 else None
        error = RefusalError(error.status_code, detail, allowed)
    return refusal_for(error).response()


def _methods(path: str) -> str:
    """Starlette would give only those of the first route that has the path."""
    routes = (route for router in _ROUTERS for route in router.routes if isinstance(route, APIRoute))
    return ", ".join(
        sorted(name for route in routes if route.path_regex.match(path) for name in route.methods or ())
    )
