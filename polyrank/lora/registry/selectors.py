"""Finds the stored version that a selector means. A selector is `name` or `name@version`."""

from polyrank.errors import NotFoundError
from polyrank.lora.registration import MAX_NAME, Registration, is_name
from polyrank.store.catalog import Catalog, Record
from polyrank.store.rollout import NO_VERSION, is_serving


def registration_of(record: Record) -> Registration:
    details = record.details | {"notices": tuple(record.details["notices"])}
    columns = "name", "version", "modality", "pinned", "kept", "status", "traffic", "suspended_by"
    return Registration(
        **details,
        **{name: getattr(record, name) for name in columns},
        current=record.version == record.current,
        serving=is_serving(record.version, record.current, record.traffic),
        tenant=record.owner or None,
        suspended=bool(record.suspended or record.suspended_by),
        name_suspended=record.suspended,
    )


def find_version(catalog: Catalog, selector: str, *owners: str, versioned: bool = True) -> Record:
    """Returns the version that a selector names, from the first of these owners that has the name."""
    name, at, version = selector.partition("@") if versioned else (selector, "", "")
    found = (catalog.find(owner, name) for owner in owners if is_name(name))
    current = next(filter(None, found), None)
    if not current:
        raise NotFoundError(f"No model or adapter is named {selector[:MAX_NAME]!r}", "model")
    if not at:
        return current
    is_number = version.isascii() and version.isdecimal() and len(version) < 10
    record = catalog.find(current.owner, name, int(version)) if is_number else None
    if not record:
        stored = ", ".join(str(other.version) for other in catalog.history(current.owner, name))
        raise NotFoundError(f"{name!r} has no version {version[:20]!r}; these are stored: {stored}", "model")
    return record


def answering_version(catalog: Catalog, selector: str, tenant: str, user: str | None) -> Record:
    """Returns the version that answers a request. Staging a tenant's first version hides no operator's adapter."""
    record = find_version(catalog, selector, tenant, "")
    if "@" in selector:
        return record
    if record.current == NO_VERSION:
        record = catalog.find("", selector) or record
    if record.current == NO_VERSION:
        problem = f"{selector!r} has only staged versions. Promote one, or ask for '{selector}@{record.version}'"
        raise NotFoundError(problem, "model")
    return catalog.for_user(record, user)
