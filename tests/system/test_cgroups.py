from cpu_tbe.system.cgroups import available_bytes


def test_the_tightest_memory_limit_counts(tmp_path):
    files = {"proc/meminfo": "MemAvailable: 9000 kB\n", "proc/self/cgroup": "0::/pod/app\n"}
    for group, limit in (("pod/app", "max"), ("pod", "5000")):
        memory = {"max": limit, "current": "4000", "stat": "anon 3700\nactive_file 100\ninactive_file 200\n"}
        files |= {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in memory.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 1300
    (tmp_path / "proc/self/cgroup").unlink()
    assert available_bytes(tmp_path) == 9000 * 1024
