from kernelopt.engine.processes import ncu


def test_ncus_table_is_found_among_other_output():
    output = """\
==PROF== Connected to process 7
a warning from the model
"ID","Process ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"
"0","7","k","Command line profiler metrics","dram__bytes_read.sum","Mbyte","1,073.7"
"0","7","k","Command line profiler metrics","dram__bytes_write.sum","","n/a"
"1","7","k","Command line profiler metrics","lts__t_sector_hit_rate.pct","%","51.2"
"""
    assert ncu.parse(output) == {
        "k (0)": {"dram__bytes_read.sum": "1,073.7 Mbyte"},
        "k (1)": {"lts__t_sector_hit_rate.pct": "51.2 %"},
    }
    assert ncu.parse("==ERROR== ERR_NVGPUCTRPERM") == {}
