"""What the deployer has said about dynamic packages."""

from dshgate.gateway.errors import Refused
from dshgate.gateway.runtime.dynamic.catalog import Catalog, Definition, Package
from dshgate.gateway.trust.answers import Answers, subject_of
from dshgate.gateway.trust.signatures import Signer


def _every_version(plugin_id: str, birth: str) -> str:
    return subject_of(["every version", plugin_id, birth])


def _code(package: Package) -> str:
    """A rejection sticks to the code, so that another name or plugin does not bring it back."""
    return subject_of(["code", package.code])


class Consent:
    def __init__(self, answers: Answers, catalog: Catalog) -> None:
        self._answers, self._catalog = answers, catalog

    def is_rejected(self, package: Package) -> bool:
        return self._answers.is_rejected(_code(package))

    def refuse_if_rejected(self, package: Package) -> None:
        if self.is_rejected(package):
            raise Refused(f"the deployer rejected the code of {package.id}, and that is final")

    def covers(self, package: Package) -> bool:
        return not self.is_rejected(package) and (
            self._answers.is_approved(package.subject)
            or self._answers.is_approved(_every_version(package.plugin, package.birth))
        )

    def approve(self, package: Package, signer: Signer | None, *, always: bool) -> None:
        with self._catalog.editing():  # the edit wakes the gateways
            self.refuse_if_rejected(package)
            self._answers.approve(package.subject, signer)
            if always:
                self._answers.approve(_every_version(package.plugin, package.birth), signer)

    def reject(self, package: Package) -> None:
        """Also ends `--always`, under which the same code with one more space would run unasked."""
        with self._catalog.editing() as contents:
            self._answers.reject(_code(package))
            self._answers.withdraw(_every_version(package.plugin, package.birth))
            for definition in contents.plugins:
                rejected = {each.id for each in self._catalog.packages(definition) if self.is_rejected(each)}
                if (attempt := definition.latest) and attempt.package in rejected:
                    attempt.status, attempt.error = "rejected", "the deployer rejected it"
                if definition.active and definition.active.package in rejected:
                    definition.active = None

    def forget(self, definition: Definition, packages: list[Package]) -> None:
        """Its approvals go with a plugin. Rejections stay."""
        for subject in (
            _every_version(definition.id, definition.birth),
            *(each.subject for each in packages),
        ):
            self._answers.withdraw(subject)
