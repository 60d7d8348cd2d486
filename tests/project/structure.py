"""Rules that keep the tree and its manual in step."""

import graphlib
import re
import unittest
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]

# A directory may include itself and those in later rows.
LAYERS = [
    ["preload"],
    ["core/process"],
    ["core/stream", "core/native", "core/datagram"],
    ["core/rc", "core/ud", "core/shm"],
    ["core/verbs"],
    ["core/socket"],
    ["core/reactor"],
    ["core/status"],
    ["core/guest"],
    ["config"],
    ["core/base"],
    ["include"],
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row}


def read(path):
    return (SOURCE / path).read_text()


def layer_of(path):
    return next((name for name in DEPTH if path.startswith(name + "/")), None)


def includes_of(path):
    names = re.findall(r'(?m)^#include "(.*)"', read(path))
    return [name if "/" in name else "include/" + name for name in names]


def sources(*tops):
    return [str(path.relative_to(SOURCE)) for top in tops
            for path in (SOURCE / top).rglob("*.[ch]pp")]


class Structure(unittest.TestCase):
    def test_includes_point_one_way(self):
        files = sources("config", "core", "preload")
        self.assertGreater(len(files), 20)
        wrong = []
        for file in files:
            own = layer_of(file)
            self.assertIsNotNone(own, f"{file} is in no layer")
            for included in includes_of(file):
                other = layer_of(included)
                if other != own and (other is None or DEPTH[other] <= DEPTH[own]):
                    wrong.append(f"{file} includes {included}")
        self.assertEqual(wrong, [])

    def test_the_foundations_have_no_cycle_of_modules(self):
        order = graphlib.TopologicalSorter()
        for file in sources("core/base", "core/guest", "core/status", "core/reactor"):
            module = Path(file).with_suffix("")
            used = {Path(name).with_suffix("") for name in includes_of(file)}
            order.add(module, *used - {module})
        self.assertGreater(len(list(order.static_order())), 20)

    def test_troubleshooting_has_exactly_the_reasons(self):
        reasons = set(re.findall(r"\bX\((\w+),", read("core/status/reason.hpp"))) - {"none"}
        reasons |= set(re.findall(r"constexpr \w+::ReasonWords (\w+)", read("tools/stat/rows.cpp")))
        documented = set(re.findall(r"(?m)^\| `(\w+)` \|", read("docs/troubleshooting.md")))
        self.assertEqual(documented, reasons)

    def test_every_setting_is_documented(self):
        code = read("config/settings.cpp")
        names = set(re.findall(r'"(RS_[A-Z_]+|RDMAV_\w+)"', code))
        names |= set(re.findall(r'\{"(\w+)", .*store<', code))
        self.assertGreater(len(names), 15)
        for page in ("docs/configuration.md", "man/librspreload.7"):
            self.assertEqual(names - set(re.findall(r"\w+", read(page))), set(), page)

    def test_a_filter_is_tried_with_every_system_call_of_a_lane(self):
        def calls(*files):
            return {name for file in files for name in re.findall(r"\bSYS_(\w+)", read(file))}
        # The loader makes these too, or the program's own call has just asked for them.
        programs_own = {"openat", "newfstatat", "rt_sigprocmask", "accept", "close_range",
                        "munlock", "recvmmsg", "sendmmsg", "sendfile", "splice",
                        "mlockall", "munlockall", "mlock2",
                        # Only for a log that has raised a signal, or might.
                        "rt_sigpending", "rt_sigtimedwait"}
        never_filtered = {"core/base/linux.hpp", "core/reactor/parting.cpp"}
        callers = set(sources("core", "config")) - never_filtered
        untried = calls(*callers) - calls("core/guest/filter.cpp") - programs_own
        self.assertEqual(untried, set(), "add them to the trials in core/guest/filter.cpp")

    def test_links_between_pages_lead_somewhere(self):
        def leads_somewhere(target, anchor):
            if not anchor or not target.exists():
                return target.exists()
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            return anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
        broken = [f"{page.name}: {name}#{anchor}"
                  for page in [*SOURCE.glob("*.md"), *SOURCE.glob("docs/**/*.md")]
                  for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)", page.read_text())
                  if not leads_somewhere(page.parent / name if name else page, anchor)]
        self.assertEqual(broken, [])

    def test_the_package_has_the_projects_version(self):
        version = re.search(r"\bversion: '(.*?)'", read("meson.build"))[1]
        self.assertTrue(read("debian/changelog").startswith(f"rspreload ({version})"))


if __name__ == "__main__":
    unittest.main()
