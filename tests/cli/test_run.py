"""rsocket-run: starting programs, --stats and --check."""

import glob
import os
import re
import resource
import shutil
import signal
import sys
import unittest

from common import BUILD, LIBRARY, PAIR, RUN, SOURCE, STAT, ToolTest

IS_LOADED = ["grep", "-q", "librspreload.so", "/proc/self/maps"]


class Starting(ToolTest):
    def test_help_and_version(self):
        self.assertIn("--promote-after", self.call(RUN, "--help").stdout)
        for script in (RUN, SOURCE / "scripts/rsocket-run"):
            self.assertRegex(self.call(script, "--version").stdout, r"^rsocket-run .* \d+\.\d+")
            self.call(script, *IS_LOADED, cwd="/")

    def test_it_is_silent_and_passes_arguments_untouched(self):
        done = self.call(RUN, "printf", "[%s]", "a b", "", "*", "--via", "$x")
        self.assertEqual((done.stdout, done.stderr), ("[a b][][*][--via][$x]", ""))

    def test_exit_status(self):
        self.call(RUN, "sh", "-c", "exit 42", status=42)
        self.call(RUN, "--", "no-such-program", status=127)
        self.call(RUN, self.write("plain", "text"), status=126)
        self.call(RUN, self.directory, status=126)

    def test_the_program_takes_its_place_and_its_signals(self):
        process = self.start(RUN, "sh", "-c", "echo $$; exec sleep 100")
        self.assertEqual(int(process.line), process.pid)
        process.terminate()
        self.assertEqual(process.wait(60), -signal.SIGTERM)

    def test_mistakes_are_named(self):
        for arguments, word in [([], "no program"), (["--fast", "true"], "--fast"),
                                (["--via"], "--via"), (["--via", "tcp", "true"], "'tcp'"),
                                (["--handshake=", "true"], "--handshake"),
                                (["--promote-after", "-1", "true"], "'-1'"),
                                (["--promote-after", "9" * 20, "true"], "9" * 20),
                                (["--config-dir", "/no/such", "true"], "/no/such")]:
            with self.subTest(arguments):
                self.assertIn(word, self.call(RUN, *arguments, status=2).stderr)

    def test_flags_beat_variables(self):
        lines = self.call(RUN, "--handshake=native", "--via", "rdma", "--require", "-v", "-v",
                          "--promote-after", "7", "--config-dir", ".", "--log-file", "log", "env",
                          env={"RS_VIA": "shm"}, cwd=self.directory).stdout.splitlines()
        self.assertEqual({line for line in lines if line.startswith("RS_")}, {
            "RS_HANDSHAKE=native", "RS_VIA=rdma", "RS_REQUIRE=1", "RS_LOG=debug",
            "RS_PROMOTE_AFTER=7", f"RS_CONFIG_DIR={self.directory}/.",
            f"RS_LOG_FILE={self.directory}/log"})

    def test_it_keeps_an_existing_preload_and_adds_itself_once(self):
        done = self.call(RUN, RUN, "printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
        self.assertEqual(done.stdout, f"libm.so.6:{LIBRARY}\n")

    def test_a_path_with_spaces_and_a_link_to_it(self):
        tree = self.directory / "my build"
        for part in (RUN, LIBRARY):
            (tree / part.parent.name).mkdir(parents=True)
            shutil.copy(part, tree / part.parent.name)
        (self.directory / "link").symlink_to(tree / "scripts/rsocket-run")
        self.assertEqual(self.call(self.directory / "link", *IS_LOADED).stderr, "")

    def test_a_bad_configuration_only_warns(self):
        self.write("preload_config", "* INTE * *\n")
        done = self.call(RUN, *PAIR, "connect", "exchange")
        self.assertIn("preload_config:1: unknown domain 'INTE'", done.stderr)

    def test_programs_out_of_reach_get_a_warning_and_still_run(self):
        static, go = BUILD / "tests/cli/static-program", BUILD / "tests/cli/go-program"
        script = self.write("script", f"#!{static}\n", 0o755)
        for program, words in [(static, "statically linked"), (script, "statically linked"),
                               (go, "Go program")]:
            self.assertIn(words, self.call(RUN, program, status=7).stderr)

    def test_a_setuid_program_gets_a_warning(self):
        self.need_root()
        if os.statvfs(self.directory).f_flag & os.ST_NOSUID:
            self.skipTest("the scratch directory is on a nosuid file system")
        program = shutil.copy("/bin/true", self.directory)
        os.chown(program, 65534, -1)
        os.chmod(program, 0o4755)
        self.assertIn("is setuid", self.call(RUN, program).stderr)


class Neighbours(ToolTest):
    def build(self, compiler, *flags, source=""):
        if not shutil.which(compiler):
            self.skipTest(f"{compiler} is not installed")
        self.call(compiler, *flags, "-o", self.directory / "program",
                  self.write("program.c", source + "int main(void) { return 7; }"))
        return self.directory / "program"

    def test_a_musl_program_runs_without_the_library(self):
        program = self.build("musl-gcc")
        for launcher in ([RUN], [RUN, RUN]):
            self.assertIn("musl", self.call(*launcher, program, status=7).stderr)

    def test_a_program_with_gccs_address_sanitizer_starts(self):
        options = 'const char* __asan_default_options(void) { return "detect_leaks=0"; }'
        self.call(RUN, self.build("gcc", "-fsanitize=address", source=options), status=7)
        self.call(self.build("gcc", "-fsanitize=address"), status=7,
                  env={"LD_PRELOAD": str(LIBRARY), "ASAN_OPTIONS": "detect_leaks=0"})

    def test_sanitizers_that_start_inside_our_own_start_up(self):
        # Their runtimes predate the wider address randomisation of current kernels.
        launcher = ["setarch", "--addr-no-randomize", RUN]
        self.call(*launcher, self.build("gcc", "-fsanitize=thread"), status=7)
        runtime = self.call("gcc", "-print-file-name=libtsan.so").stdout.strip()
        self.call(*launcher[:2], "env", f"LD_PRELOAD={runtime} {LIBRARY}", "true")

    def test_time_outs_expire_under_a_stopped_clock(self):
        fakes = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
        if not fakes:
            self.skipTest("libfaketime is not installed")
        script = self.write("wait.py", """
import select, socket
listener = socket.create_server(("127.0.0.1", 0))
a = socket.create_connection(listener.getsockname())
b = listener.accept()[0]
while b.getsockopt(0x10001, 1, 16).count(b"shm") != 2:
    a.send(b"x"), b.recv(1), b.send(b"x"), a.recv(1)
print(select.select([b], [], [], 0.05)[0])
""")
        done = self.call(RUN, sys.executable, script,
                         env={"LD_PRELOAD": fakes[0], "FAKETIME": "2020-01-01 00:00:00"})
        self.assertEqual(done.stdout, "[]\n")

    def test_the_summary_blames_a_library_that_must_see_the_calls(self):
        later = BUILD / "tests/conformance/libdefines-recv.so"
        text = self.call(RUN, "--stats", "-v", *PAIR, "connect", "exchange",
                         env={"LD_PRELOAD": f"{LIBRARY} {later}"}).stderr
        self.assertIn("another library defines recv()", text)
        self.assertIn("(other_library)", text)


class Exclusions(ToolTest):
    SERVER = "\nimport socket\nsocket.socket()\n"

    def is_excluded(self, *command):
        return "via=none excludes" in self.call(RUN, "-v", *command).stderr

    def test_a_script_goes_by_its_own_name_and_its_interpreters(self):
        python = os.path.basename(sys.executable)
        self.environment["PATH"] = f"{self.directory}:{os.path.dirname(sys.executable)}:/bin"
        for line in (sys.executable, f"{sys.executable} -B", f"/usr/bin/env {python}",
                     f"/usr/bin/env -S A=1 {python} -X utf8"):
            self.write("gunicorn", f"#!{line}{self.SERVER}", 0o755)
            for name, excluded in (("gunicorn", True), ("python", True), ("uvicorn", False)):
                with self.subTest(line=line, name=name):
                    self.write("preload_config", f"{name} * * * via=none\n* * * *\n")
                    self.assertEqual(self.is_excluded("gunicorn"), excluded)
                    report = self.call(RUN, "--check", "gunicorn").stdout
                    self.assertEqual(bool(re.search(r"via +none", report)), excluded)

    def test_a_script_that_is_only_an_argument_lends_no_name(self):
        self.write("preload_config", "backup * * * via=none\n* * * *\n")
        script = self.write("backup", "#!/bin/sh\n", 0o755)
        self.assertFalse(self.is_excluded(sys.executable, "-c", self.SERVER, script))

    def test_a_flag_that_overrides_one_is_reported(self):
        table = self.write("preload_config", "python * * * via=none\n")
        words = f"overrides the exclusion at {table}:1"
        self.assertIn(words, self.call(RUN, "--via=shm", sys.executable, "-c", self.SERVER).stderr)
        self.assertIn(words, self.call(RUN, "--via=shm", "--check", sys.executable).stdout)


class Log(ToolTest):
    # Python itself ignores the two signals.
    TALKER = """
import os, signal, socket, sys
signal.signal(signal.SIGXFSZ, signal.SIG_DFL), signal.signal(signal.SIGPIPE, signal.SIG_DFL)
exec(sys.argv[1])
for _ in range(2000):
    socket.socket().close()
"""

    def talk(self, *flags, first="pass", **options):
        self.write("preload_config", "* * STREAM * via=none\n* * * *\n")
        return self.call(RUN, "-v", *flags, sys.executable, "-c", self.TALKER, first, **options)

    def test_past_the_limit_on_file_size(self):
        done = self.talk("--log-file", self.directory / "log",
                         preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512)))
        self.assertEqual(done.stderr.count("File too large"), 1)

    def test_a_fifo_that_nobody_opens_or_nobody_reads(self):
        fifo = self.directory / "fifo"
        os.mkfifo(fifo)
        self.assertIn(f"cannot write to {fifo}", self.talk("--log-file", fifo).stderr)
        idle = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
        self.addCleanup(os.close, idle)
        self.talk("--log-file", fifo)
        self.assertIn(b"stays on the kernel", os.read(idle, 200))

    def test_standard_error_that_is_full_or_broken(self):
        self.write("preload_config", "* * * * via=none\n")
        for broken in (False, True):
            reader, writer = os.pipe()
            self.addCleanup(os.close, writer)
            os.close(reader) if broken else self.addCleanup(os.close, reader)
            self.call("bash", "-c", f'exec "$@" 2>&{writer}', "bash", RUN, "-v", sys.executable,
                      "-c", self.TALKER, "pass", pass_fds=[writer])

    def test_a_worker_that_has_dropped_privileges_still_logs(self):
        self.need_root()
        log = self.write("log", "", 0o600)
        done = self.talk("--log-file", log,
                         first="os.setuid(65534); os.fork() and os._exit(os.wait()[1])")
        self.assertEqual(done.stderr, "")
        self.assertEqual(log.read_text().count("stays on the kernel"), 2000)


class Stats(ToolTest):
    def test_bytes_by_path_and_reasons(self):
        text = self.call(RUN, "--stats", *PAIR, "connect", "promote").stderr
        self.assertIn("2 of 2 sockets accelerated", text)
        self.assertRegex(text, r"shm +[\d.]+ [KM]iB")
        text = self.call(RUN, "--stats", *PAIR, "connect", "exchange=3").stderr
        self.assertIn("0 of 2 sockets accelerated", text)
        self.assertRegex(text, r"kernel +11\.7 KiB\n +2 on the kernel: .*\(below_threshold\)")

    def test_only_the_program_itself_reports_having_no_socket(self):
        text = self.call(RUN, "--stats", "bash", "-c", "/bin/true; /bin/true; exit").stderr
        self.assertRegex(text, r"\Arspreload: summary of bash\[\d+\]: no socket.*\n\Z")
        self.assertIn("(excluded)", self.call(RUN, "--stats", "--via=none", "true").stderr)

    def test_the_summary_follows_the_log_file(self):
        log = self.directory / "log"
        self.call(RUN, "--stats", "--log-file", log, "cat")
        self.assertIn("summary of cat", log.read_text())

    def test_nothing_goes_to_a_reused_descriptor(self):
        data = self.directory / "data"
        self.call(RUN, "--stats", "-vv", *PAIR, f"reuse-stderr={data}", "connect", "promote")
        self.assertEqual(data.read_bytes(), b"")


class Check(ToolTest):
    def test_a_host_with_nothing_set_is_fine(self):
        text = self.call(RUN, "--check").stdout
        self.assertRegex(text, r"shared memory +usable")
        self.assertRegex(text, r"pinned memory +\S")
        self.assertRegex(text, r"handshake +auto +\(default\)")

    def test_settings_name_their_sources(self):
        table = self.write("preload_config",
                           "# rules\nsshd * * * via=none\nca * STREAM * via=rdma require=yes\n")
        self.write("mem_default", "65536\n")
        text = self.call(RUN, "--via", "shm", "--check", "cat", env={"RS_SQ_SIZE": "99"}).stdout
        for line in [f"mem_default 65536 ({self.directory}/mem_default)",
                     "sqsize_default 99 (RS_SQ_SIZE)", "via shm (--via)",
                     f"require yes ({table}:3)", "TCP, TCP6, AF_IB sockets of cat",
                     f"rule ca * STREAM * via=rdma require=yes ({table}:3)",
                     "UDP, UDP6 sockets of cat\n rule none matches"]:
            self.assertIn(line, re.sub(" +", " ", text))

    def test_the_rendezvous_directory_is_tried(self):
        def check(path):
            return self.call(RUN, "--rendezvous-dir", path, "--check", cwd=self.directory).stdout
        self.assertIn("No problem found", check("."))
        self.assertEqual(list(self.directory.iterdir()), [])
        self.assertRegex(check("missing"), "RS_RENDEZVOUS_DIR, .*/missing: No such file")
        self.directory.chmod(0o1777)
        self.assertIn("sticky", check("."))
        for path, problem in (("here", "not a full path"), ("/" + "x" * 83, "longer than 83")):
            done = self.call(RUN, "--check", env={"RS_RENDEZVOUS_DIR": path}, status=1)
            self.assertIn(problem, done.stdout)

    def test_errors_fail_and_name_the_place(self):
        table = self.write("preload_config", "\n* * STEAM *\n")
        self.assertIn(f"error: {table}:2: unknown type 'STEAM'",
                      self.call(RUN, "--check", status=1).stdout)
        table.unlink()
        self.assertIn("error: RS_VIA: unknown lane 'ib'",
                      self.call(RUN, "--check", env={"RS_VIA": "ib"}, status=1).stdout)

    def test_warnings_have_remedies_and_do_not_fail(self):
        self.write("preload_config", "nginx * * *\n")
        text = self.call(RUN, "--check", "cat", env={"RS_REQUIER": "1", "RS_TURBO": "1"}).stdout
        for problem in [r"'RS_REQUIER' \(did you mean RS_REQUIRE\?\)", "'RS_TURBO'",
                        "no rule matches cat"]:
            self.assertRegex(text, f"warning: .*{problem}\n  remedy: ")


class Manuals(ToolTest):
    def complete(self, *words):
        tool = words[0]
        return self.call("bash", "-c", f"""
            source /usr/share/bash-completion/bash_completion
            source "{SOURCE}/tools/completion/{tool}.bash"
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMP_LINE="$*" COMP_POINT=${{#COMP_LINE}}
            _{tool.replace("-", "_")} 2>/dev/null; echo "${{COMPREPLY[@]}}"
            """, "bash", *words).stdout.split()

    def test_every_option_is_in_the_manual_and_completes(self):
        for tool in (RUN, STAT):
            options = set(re.findall(r"--[a-z-]+", self.call(tool, "--help").stdout))
            self.assertEqual(set(self.complete(tool.name, "--")), options)
            page = (SOURCE / f"man/{tool.name}.1").read_text()
            self.assertEqual({"-" + name for name in re.findall(r"Fl (-[a-z-]+)", page)}, options)

    def test_values_and_programs_complete(self):
        self.assertEqual(self.complete("rsocket-run", "--handshake", "n"), ["native"])
        self.assertIn("printenv", self.complete("rsocket-run", "--via", "shm", "-v", "printe"))


if __name__ == "__main__":
    unittest.main()
