import pytest

from semcache_core.tools.tables import read_table


def read(tmp_path, content):
    (path := tmp_path / "table.csv").write_bytes(content)
    return read_table(path, ["text", "category"])


@pytest.mark.parametrize(
    "text",
    [
        'text,category\n"Why, é?",a\n',
        "\ufeffA title\r\n\r\n Category ;TEXT;\r\n;;\r\na;Why, é?;\r\n",
        "id\ttext\tcategory\n1\tWhy, é?\ta",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text.encode()) == [("Why, é?", "a")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"question,intent\nWhy?,a", "no header with the columns text, category"),
        (b"text,category\nWhy?,a\nHow?", "line 3: no value for category"),
        (b"text,category\nWhy, oh why?,a", "line 2: more cells"),
        (b'text,category\n"Why?,a\nHow?,b\n"What" now?,c', "line 2: a quote is not closed"),
        (b'text\tcategory\n"Why?\ta\nIs it 15"\tb', "line 2: a quote is not closed"),
        (b'text,category\nWhy?,"a', "line 2: a quote is not closed"),
        (b"text,category,\nWhy, oh why?,a", "line 2: more cells"),
        ("text,category".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_by_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_a_quotation_at_the_start_of_a_tab_separated_cell_is_kept(tmp_path):
    assert read(tmp_path, b'text\tcategory\n"Pro" or "Team"?\ta') == [('"Pro" or "Team"?', "a")]


def test_a_repeated_header_is_passed_over_but_a_row_that_starts_like_it_is_not(tmp_path):
    (path := tmp_path / "joined.csv").write_text("text,category\na,b\nText,Category\ntext,c\n")
    assert read_table(path, ["text", "category"]) == [("a", "b"), ("text", "c")]
