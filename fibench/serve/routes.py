"""The routes. Those that may read the dataset are not async, so FastAPI gives each a thread."""

import asyncio
import json
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from fastapi.security import HTTPBearer
from starlette.convertors import PathConvertor, register_url_convertor

from fibench.schema import Definition, Record, Solution, Workload
from fibench.serve import models
from fibench.serve.auth import AuthMiddleware
from fibench.serve.leaderboard import LeaderboardCache
from fibench.serve.models import MAX_WAIT_S, HTTPError, TaskView
from fibench.serve.service import Service
from fibench.serve.task import Task
from fibench.version import __version__

_KEEP_ALIVE_S = 15
_MAX_FAULTS = 20
_MAX_MESSAGE = 1000


class _AnyText(PathConvertor):
    """A name may hold slashes and line breaks."""

    regex = "(?s:.+)"


register_url_convertor("text", _AnyText())


def make_app(service: Service, token: str, stop: Callable[[], None]) -> FastAPI:
    # The middleware enforces the token. This only tells OpenAPI of it.
    bearer = Depends(HTTPBearer(auto_error=False))
    app = FastAPI(title="fibench", version=__version__, dependencies=[bearer], redoc_url=None)
    app.add_middleware(AuthMiddleware, token=token, max_body_bytes=service.policy.max_body_bytes)
    for kind in (HTTPError, RequestValidationError, sqlite3.Error):
        app.add_exception_handler(kind, _error_response)
    _add_task_routes(app, service)
    _add_dataset_routes(app, service)

    @app.get("/")
    async def index() -> dict[str, Any]:
        """This list."""
        endpoints = [
            {"method": method.upper(), "path": path, "description": route["description"]}
            for path, routes in app.openapi()["paths"].items()
            for method, route in routes.items()
        ]
        return {"name": "fibench", "version": __version__, "docs": "/docs", "endpoints": endpoints}

    @app.get("/health")
    def health() -> models.Health:
        """The devices and the queue. It needs no token."""
        devices = service.evaluator.devices
        return models.Health(
            status="ok" if any(device.is_healthy for device in devices) else "unavailable",
            workers=[models.WorkerInfo(device=d.name, healthy=d.is_healthy) for d in devices],
            queue_size=service.queue.scheduler.waiting,
        )

    @app.post("/shutdown")
    async def shutdown() -> dict[str, str]:
        """Stops the server. Unfinished tasks are run at its next start."""
        stop()
        return {"status": "shutting_down"}

    return app


def _add_task_routes(app: FastAPI, service: Service) -> None:
    queue = service.queue

    @app.post("/evaluate")
    def evaluate(
        submission: models.Submission,
        request: Request,
        idempotency_key: Annotated[str | None, Header(max_length=240)] = None,
    ) -> models.Receipt:
        """Queues a solution."""
        address = request.client.host if request.client else ""
        return service.submit(submission, address, idempotency_key)

    @app.post("/tasks/batch", response_model=list[TaskView])
    async def tasks(batch: models.TaskIds) -> Response:
        """Several tasks, once all are over or `timeout` seconds have passed."""
        return _json(b"[%b]" % b",".join(await awaited(batch.task_ids, batch.timeout)))

    @app.get("/tasks/{task_id}", response_model=TaskView)
    async def task(
        task_id: str, timeout: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0
    ) -> Response:
        """A task, once it is over or `timeout` seconds have passed."""
        return _json((await awaited([task_id], timeout))[0])

    @app.delete("/tasks/{task_id}", response_model=TaskView)
    async def cancel(task_id: str) -> Response:
        """Ends a task, which fails with the error `cancelled` and keeps its finished traces."""
        if isinstance(found := queue.find(task_id), Task):
            queue.finish(found, "cancelled")
        return _json(queue.view(found))

    @app.get("/tasks/{task_id}/events", response_class=StreamingResponse)
    async def events(task_id: str) -> Response:
        """Server-sent events: each `progress` has the new traces, and `result` the whole task."""
        stream = progress(queue.find(task_id))
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(stream, media_type="text/event-stream", headers=headers)

    async def awaited(ids: list[str], seconds: float) -> list[bytes]:
        def is_done(task: Task) -> bool:
            return task.is_finished or service.is_closing()

        found = {id: queue.find(id) for id in dict.fromkeys(ids)}
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, MAX_WAIT_S)):
                for task in (task for task in found.values() if isinstance(task, Task)):
                    with _watching(task, is_done) as done:
                        if not is_done(task):
                            await done.wait()
        views = {id: queue.view(task) for id, task in found.items()}
        return [views[id] for id in ids]

    async def progress(task: Task | bytes) -> AsyncIterator[bytes]:
        if isinstance(task, Task):
            traces, sent = task.traces, 0
            with _watching(task, lambda _: True) as changed:
                while not task.is_finished:
                    if service.is_closing():
                        return
                    changed.clear()
                    with queue.lock:
                        # A task that was put back has a new list.
                        sent = sent if task.traces is traces else 0
                        update = task.to_json(traces_from=sent, finished=len(task.traces))
                        traces, sent = task.traces, len(task.traces)
                    yield b"event: progress\ndata: %b\n\n" % update
                    with suppress(TimeoutError):
                        if not task.is_finished:
                            await asyncio.wait_for(changed.wait(), _KEEP_ALIVE_S)
        yield b"event: result\ndata: %b\n\n" % queue.view(task)


def _add_dataset_routes(app: FastAPI, service: Service) -> None:
    cache = service.cache
    pages = LeaderboardCache(cache.dataset, allow_loose=service.policy.allow_loose)

    @app.get("/definitions")
    def definitions() -> list[models.DefinitionInfo]:
        """The name and description of each definition."""
        every = cache.definitions().values()
        return [models.DefinitionInfo(name=one.name, description=one.description) for one in every]

    @app.get("/definitions/{name}", response_model=Definition)
    def definition(name: str) -> Response:
        """A definition."""
        return _with_defaults(cache.definition(name))

    @app.get("/definitions/{name}/workloads", response_model=list[Workload])
    def workloads(name: str) -> Response:
        """A definition's workloads."""
        return _json(b"[%b]" % b",".join(one.to_json() for one in cache.workloads(name)))

    @app.get("/workloads/{uuid}", response_model=Workload)
    def workload(uuid: str) -> Response:
        """A workload of any definition."""
        for name in cache.definitions():
            if found := next((one for one in cache.workloads(name) if one.uuid == uuid), None):
                return _with_defaults(found)
        raise HTTPError(404, f"Workload not found: {uuid}")

    @app.get("/solutions/{name:text}", response_model=Solution)
    def solution(name: str) -> Response:
        """A submitted solution by its normalized name, or one that is filed in the dataset."""
        if submission := service.queue.submission_of(name):
            return _json(submission.solution.to_json())
        return _json(cache.solution(name).to_json())

    @app.get("/leaderboard", response_class=HTMLResponse)
    async def leaderboard() -> Response:
        """The page of `fibench report --html`."""
        return HTMLResponse(await pages.page())


@contextmanager
def _watching(task: Task, matters: Callable[[Task], bool]) -> Iterator[asyncio.Event]:
    event = asyncio.Event()
    wake = partial(asyncio.get_running_loop().call_soon_threadsafe, event.set)

    def listener() -> None:
        if matters(task):
            wake()

    task.listeners.add(listener)
    try:
        yield event
    finally:
        task.listeners.remove(listener)


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")


def _with_defaults(record: Record) -> Response:
    """A record with every key, as FlashInfer-Bench's clients may look up one that was unset."""
    return JSONResponse(record.model_dump(mode="json"))


async def _error_response(_: Request, error: Exception) -> Response:
    detail: object
    if isinstance(error, RequestValidationError):
        # FastAPI would echo the input, which may be large, or no valid JSON.
        faults = error.errors()[:_MAX_FAULTS]
        status = 422
        detail = [
            {"type": f["type"], "loc": f["loc"], "msg": f["msg"][:_MAX_MESSAGE]} for f in faults
        ]
    elif isinstance(error, HTTPError):
        status, detail = error.status, str(error)
    else:
        status, detail = 503, f"the server cannot use its task file: {error}"
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")
