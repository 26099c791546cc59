"""Bytes, flags, codes and numbers that only a deliberate change may move: see pinned.py."""

import json

import pinned


def differences(then, now, place=()):
    """Keys may be added."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [x for k in then for x in differences(then[k], now.get(k, "gone"), (*place, k))]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return differences(dict(enumerate(then)), dict(enumerate(now)), place)
    return [] if then == now else [(place, then, now)]


def test_nothing_that_is_pinned_has_changed(tmp_path):
    assert differences(json.loads(pinned.FILE.read_text()), pinned.observe(tmp_path)) == []
