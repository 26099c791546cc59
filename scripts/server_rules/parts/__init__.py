"""Each module or package here is one part of a release's rules, and is found by its name.

It has `SERVERS`, the names of those that it reads, and `read(source: Source) -> dict[str, Any]`,
which gives JSON data. Each call gets a process of its own, so it may import the release. With
`NEWEST_ONLY = True`, its file holds only the newest release that was given.
"""
