"""Names the layer that failed, so that the gateway can name the cure."""


class LayerFailed(Exception):
    """Its arguments are the layer, the errno (or 0) and the detail."""


class Layer:
    """`with Layer("landlock"):` turns any failure inside into LayerFailed. No layer is best-effort."""

    def __init__(self, name: str, subject: str = "") -> None:
        self.name, self.subject = name, subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or isinstance(error, LayerFailed):
            return
        errno, detail = (error.errno, error.strerror) if isinstance(error, OSError) else (0, None)
        raise LayerFailed(
            self.name, errno or 0, ": ".join(filter(None, [self.subject, detail or str(error)]))
        )
