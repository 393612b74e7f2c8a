"""Lays a package and its dependencies out as one tree without links.

The layout depends only on who needs whom, not on how an installer arranged them: breadth first and by
name, each dependency goes to the top if its name is free there, and otherwise beneath its dependant.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.manifest import Need
from dshgate.gateway.packages.names import contained
from dshgate.gateway.packages.package import MODULES, Package
from dshgate.gateway.packages.tree import Tree, tree_hash

# Given what is not installed, and for whom, gives a package or None for each. It gets a whole level
# of the tree at a time, so that it can download in parallel.
Supplier = Callable[[list[tuple[Package, Need]]], list[Package | None]]


@dataclass
class _Place:
    package: Package
    prefix: str = ""
    parent: "_Place | None" = None
    modules: dict[str, "_Place"] = field(default_factory=dict)

    def sees(self, name: str) -> "_Place | None":
        """What `import name` finds from here."""
        return self.modules.get(name) or (self.parent.sees(name) if self.parent else None)

    def install(self, name: str, package: Package) -> "_Place":
        place = self.modules[name] = _Place(package, f"{self.prefix}{MODULES}/{name}/", self)
        if place.prefix.count(f"{MODULES}/") > limits.MAX_NESTING:
            raise Refused(f"the versions of {name} conflict in a cycle that no folder of copies can hold")
        return place


def _same(one: Package, other: Package) -> bool:
    return one is other or (str(one) == str(other) and one.digests == other.digests)


def lay_out(root: Package, supply: Supplier | None = None, *, complete: bool = True) -> dict[str, Package]:
    """Each package by the prefix of its files in the tree. Unless `complete`, missing ones are left out."""
    top = _Place(root)
    layout = {"": root}
    level, allowance = [top], limits.MAX_NEEDS
    while level:
        needs = ((place, need) for place in level for need in place.package.manifest.needs())
        wanted = list(islice(needs, allowance + 1))
        if (allowance := allowance - len(wanted)) < 0:
            raise Refused(limits.TOO_MANY_NEEDS)
        found = {index: place.package.locate(need) for index, (place, need) in enumerate(wanted)}
        if supply:
            absent = {
                index: (place.package, need)
                for index, (place, need) in enumerate(wanted)
                if not found[index] and not (need.peer and place.sees(need.name))
            }
            found.update(zip(absent, supply(list(absent.values())), strict=True))
        level = []
        for (place, need), package in zip(wanted, found.values(), strict=True):
            if package is None and complete and not need.optional:
                raise place.package.missing(need)
            seen = place.sees(need.name)
            if package and not (seen and _same(seen.package, package)):
                level.append((place if seen else top).install(need.name, package))
        layout |= {place.prefix: place.package for place in level}
        if len(layout) > limits.MAX_PACKAGES:
            raise Refused(limits.TOO_MANY_PACKAGES)
    return layout


def hash_as_found(root: Package) -> str:
    """The hash of a package with those dependencies that lie beside it."""
    layout = lay_out(root, complete=False)
    return tree_hash(
        {prefix + path: sha for prefix in layout for path, sha in layout[prefix].digests.items()}
    )


def write(layout: dict[str, Package], tree: Tree) -> None:
    listings = [package.files for package in layout.values()]  # a refusal comes before any copying
    for (prefix, package), files in zip(layout.items(), listings, strict=True):
        for path, chunks in zip(files, package.volume.read(files.values()), strict=True):
            tree.write(contained(prefix + path), chunks)
