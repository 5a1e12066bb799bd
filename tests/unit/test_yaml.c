/* Reading YAML: types, aliases, lines in errors, and limits. */
#include "testing.h"

#include "base/buffer.h"
#include "submit/yaml/document.h"
#include "submit/yaml/pyyaml.h"

static struct arena arena;

static int tear_down(void **state)
{
    (void)state;
    arena_free(&arena);
    return 0;
}

static const struct value *parsed(const char *text)
{
    const struct value *root;
    struct error error = {0};
    document_parse(&arena, "f", text, strlen(text), &root, &error);
    assert_string_equal(error.message, "");
    return root;
}

static const char *error_for_bytes(const char *bytes, size_t length)
{
    const struct value *root;
    struct error error = {0};
    assert_false(document_parse(&arena, "f", bytes, length, &root, &error));
    assert_int_equal(error.kind, ERROR_INVALID);
    return arena_strdup(&arena, error.message);
}

static const char *error_for(const char *text)
{
    return error_for_bytes(text, strlen(text));
}

TEST(values_become_pythons_text)
{
    static const char *const cases[][2] = {
        {"010", "8"},
        {"0x10", "16"},
        {"2:4", "124"},
        {"1.10", "1.1"},
        {"2.0", "2.0"},
        {"0.00001", "1e-05"},
        {"1e-3", "1e-3"},
        {"on", "True"},
        {"'on'", "on"},
        {"", "None"},
        {"[1, a, yes, '1']", "[1, 'a', True, '1']"},
        {"[{1: ~, no: \"it's\"}]", "[{1: None, False: \"it's\"}]"},
        {"!!str 010", "010"},
        {"!!float 1e-3", "0.001"},
        {"!!int '7'", "7"},
        {"2020-06-01", "2020-06-01"},
        {"0xffffffffffffffffff", "4722366482869645213695"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const struct value *root = parsed(arena_printf(&arena, "a: %s", cases[i][0]));
        assert_string_equal(value_python_text(&arena, root->items[0]), cases[i][1]);
    }
}

TEST(json_keeps_types_and_large_integers)
{
    const struct value *root = parsed("a: [9007199254740993, 0.5, .inf, no, ~, '1']");
    assert_string_equal(json_finish(value_json(root), &arena),
                        "{\"a\":[9007199254740993,0.5,\"inf\",false,null,\"1\"]}");
}

TEST(values_know_their_line_and_path)
{
    const struct value *root =
        parsed("\xef\xbb\xbf"
               "a: 1\r\nb: &x\r\n  c: 2\r\n\r\nd:\r\n- <<: *x\r\n  '<<': 3\r\na: 4\r\n---\r\n");
    const struct value *element = value_get(root, "d")->items[0];
    struct error error;
    assert_string_equal(value_python_text(&arena, root),
                        "{'a': 4, 'b': {'c': 2}, 'd': [{'c': 2, '<<': 3}]}");
    assert_int_equal(value_get(root, "a")->line, 8);
    assert_int_equal(value_get(root, "d")->line, 5);
    value_error(value_get(element, "c"), &error, "no");
    assert_string_equal(error.message, "f:3: d[0].c: no");
    assert_int_equal(parsed("# nothing\n")->count, 0);
}

TEST(what_is_wrong_is_refused_with_its_line)
{
    static const char *const cases[][2] = {
        {"a:\n\tb: 1", "f:2: found character"},
        {"a: 1\nb: 'open\nc: 2", "from line 2"},
        {"a: 1\nb: \xe9t\xe9", "f:2: invalid"},
        {"a: 1\nb: \"\\0\"", "f:2: text cannot hold a NUL"},
        {"a: 1\n---\nb: 2", "f:3: a second document"},
        {"\n- a", "f:2: expected a map"},
        {"a: &x [*x]", "f:1: this alias names no anchor"},
        {"a: {workspace}/b", "in quotes"},
        {"a: 1\n[b]: 2", "f:2: a key cannot be a list"},
        {"a: 1\nb:\xc2\xa0x\nc: 2", "line 2 has a no-break space"},
        {"a: 1\rb:\xc2\xa0x\rc: 2", "line 2 has a no-break space"},
        {"a:\r  b: 1\r\xc2\xa0 c\rd: 2", "line 3 has no-break spaces"},
        {"a: 1\r\nb: 2\rc: \xff", "f:3: invalid leading UTF-8"},
        {"<<: 1", "f:1: '<<' takes a map"},
        {"a: !!python/object/apply:os.system [id]", "f:1: this tag is unknown"},
        {"a: !!int x", "does not fit"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_contains(error_for(cases[i][0]), cases[i][1]);
    assert_contains(error_for_bytes("a: 1\nb: \0", 9), "f:2: control characters");
}

static const char *alias_bomb(int levels, const char *before, int width, const char *after)
{
    struct buffer text = {0};
    buffer_add(&text, "a0: &a0 {}\n");
    for (int level = 1; level <= levels; level++) {
        buffer_printf(&text, "a%d: &a%d %s", level, level, before);
        for (int i = 0; i < width; i++)
            buffer_printf(&text, "*a%d, ", level - 1);
        buffer_printf(&text, "%s\n", after);
    }
    return buffer_finish(&text, &arena);
}

TEST(sizes_are_bounded)
{
    assert_int_equal(parsed(alias_bomb(3, "[", 9, "]"))->count, 4);
    assert_contains(error_for(alias_bomb(30, "[", 9, "]")), "aliases written out");
    assert_contains(error_for(alias_bomb(30, "{<<: [", 9, "]}")), "aliases written out");
    assert_contains(error_for(alias_bomb(100, "[", 1, "]")), "nest 64 deep");
    assert_contains(error_for(alias_bomb(100, "{<<: [", 1, "]}")), "nest 64 deep");

    char *text = memset(arena_alloc(&arena, MAX_YAML_BYTES + 2, 1), '[', MAX_YAML_BYTES + 1);
    assert_contains(error_for(text), "1 MiB at most");
    assert_contains(error_for(text + 1), "nest 64 deep");
    assert_contains(error_for(arena_printf(&arena, "a: 1%0300d", 0)), "256 digits");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_become_pythons_text),
        cmocka_unit_test(json_keeps_types_and_large_integers),
        cmocka_unit_test(values_know_their_line_and_path),
        cmocka_unit_test(what_is_wrong_is_refused_with_its_line),
        cmocka_unit_test(sizes_are_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, tear_down);
}
