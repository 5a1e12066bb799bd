/* Typed reading of JSON and YAML. The JSON is written here with single quotes. */
#include "testing.h"

#include "base/fields.h"
#include "submit/yaml/document.h"

static struct arena arena;
static struct error error;
static const char *const colours[] = {"red", "green"};

struct sample {
    bool flag;
    int count, colour, inner, items[2], item_count;
    uint64_t id;
    double rate;
    millis timeout;
    const char *name;
    struct strlist words;
};

static bool sample_fields(struct fields *fields, struct sample *sample)
{
    field_bool(fields, "flag", &sample->flag);
    field_int(fields, "count", &sample->count, 1, 200);
    sample->colour = field_choice(fields, "colour", sample->colour, colours, COUNT_OF(colours));
    field_hex64(fields, "id", &sample->id);
    field_double(fields, "rate", &sample->rate);
    field_duration(fields, "timeout", &sample->timeout);
    field_text(fields, "name", &sample->name);
    field_strings(fields, "words", &sample->words);
    struct fields inner = field_object(fields, "inner");
    field_int(&inner, "size", &sample->inner, 0, 9);
    fields_reject_unknown(&inner);
    sample->item_count = field_list(fields, "items", sample->item_count, COUNT_OF(sample->items));
    for (int i = 0; i < sample->item_count; i++) {
        struct fields item = field_item(fields, "items", (size_t)i);
        field_require(&item, "size");
        field_int(&item, "size", &sample->items[i], 0, 9);
    }
    fields_reject_unknown(fields);
    return fields_ok(fields);
}

static bool read_json(const char *quoted, struct sample *sample)
{
    char *text = arena_strdup(&arena, quoted);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *json = json_loads(text, 0, NULL);
    struct fields fields = fields_read_json(json, "sample", &arena, &error);
    bool ok = sample_fields(&fields, sample);
    json_decref(json);
    return ok;
}

static bool read_yaml(const char *text, struct sample *sample)
{
    const struct value *root;
    assert_true(document_parse(&arena, "a.yaml", text, strlen(text), &root, &error));
    struct fields fields = fields_read_yaml(root, &arena, &error);
    return sample_fields(&fields, sample);
}

static void expect_full(const struct sample *sample)
{
    assert_true(sample->flag && sample->count == 16 && sample->colour == 1 && sample->inner == 3);
    assert_true(sample->id == 0xfedcba9876543210 && sample->rate == 1e-3);
    assert_true(sample->timeout == 90000 && sample->item_count == 2 && sample->items[1] == 5);
    assert_string_equal(sample->name, "2020");
    assert_string_equal(strlist_join(&arena, &sample->words, "|"), "a|1");
}

TEST(json_and_yaml_read_alike_and_what_is_written_reads_back)
{
    struct sample from_json = {0}, from_yaml = {0}, copy = {0};
    assert_true(read_json("{'flag': true, 'count': 1.6e1, 'colour': 'GREEN', 'rate': 1e-3, 'id': "
                          "'fedcba9876543210', 'timeout': 90, 'name': '2020', 'words': ['a', '1'], "
                          "'inner': {'size': 3}, 'items': [{'size': 4}, {'size': 5}]}",
                          &from_json));
    expect_full(&from_json);
    assert_true(read_yaml("{flag: 'yes', count: '16', colour: Green, id: fedcba9876543210, rate: "
                          "1e-3, timeout: 1m30s, name: 2020, words: [a, 1], inner: {size: 3}, "
                          "items: [{size: 4}, {size: 5}]}",
                          &from_yaml));
    expect_full(&from_yaml);

    struct fields writer = fields_write_json();
    sample_fields(&writer, &from_yaml);
    assert_true(read_json(json_finish(writer.object, &arena), &copy));
    expect_full(&copy);
    arena_free(&arena);
}

TEST(a_missing_or_invalid_member_keeps_its_default)
{
    struct sample sample = {.count = 7, .colour = 1, .name = "default"};
    assert_true(read_json("{'count': null}", &sample));
    assert_true(read_yaml("count: ''\nname: ' '\ninner:\n", &sample));
    assert_false(read_json("{'count': 0, 'colour': 'blue', 'name': 1}", &sample));
    assert_true(sample.count == 7 && sample.colour == 1);
    assert_string_equal(sample.name, "default");

    /* A section that is left blank, as in `engine: ""`. */
    struct fields blank =
        fields_read_yaml(&(struct value){.kind = VALUE_STRING, .text = ""}, &arena, &error);
    assert_true(sample_fields(&blank, &sample));
    arena_free(&arena);
}

TEST(the_first_error_in_json_names_its_path)
{
    static const char *const cases[][2] = {
        {"[]", "sample must be a mapping"},
        {"{'flag': 1, 'count': 0}", "sample: \"flag\" must be true or false, not 1"},
        {"{'count': '3'}", "\"count\" must be a whole number from 1 to 200"},
        {"{'count': 1e300}", "\"count\""},
        {"{'id': 'f'}", "\"id\""},
        {"{'timeout': -1}", "\"timeout\""},
        {"{'words': [1]}", "\"words\""},
        {"{'inner': {'sise': 1}}",
         "sample, \"inner\": \"sise\" is unknown here; did you mean size"},
        {"{'items': [{}, {}, {}]}", "a list of 2 at most"},
        {"{'items': [{'size': 1}, {}]}", "sample, items[1]: \"size\" is missing"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(read_json(cases[i][0], &(struct sample){0}));
        assert_int_equal(error.kind, ERROR_INVALID);
        assert_contains(error.message, cases[i][1]);
    }
    arena_free(&arena);
}

TEST(the_first_error_in_yaml_names_its_line)
{
    static const char *const cases[][2] = {
        {"count: 0\nflag: maybe", "a.yaml:2: flag: expected true or false, not 'maybe'"},
        {"count: 2:4", "a.yaml:1: count: "},
        {"rate: fast", "a.yaml:1: rate: "},
        {"name: [a]", "expected text, not a list"},
        {"words:\n- a\n- [b]", "a.yaml:3: words[1]: "},
        {"inner: 3", "a.yaml:1: inner: expected a map"},
        {"items:\n- other: 1", "a.yaml:2: items[0]: the key 'size' is missing"},
        {"\ncolor: red", "a.yaml:2: color: unknown key; did you mean 'colour'?"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(read_yaml(cases[i][0], &(struct sample){0}));
        assert_contains(error.message, cases[i][1]);
    }
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(json_and_yaml_read_alike_and_what_is_written_reads_back),
        cmocka_unit_test(a_missing_or_invalid_member_keeps_its_default),
        cmocka_unit_test(the_first_error_in_json_names_its_path),
        cmocka_unit_test(the_first_error_in_yaml_names_its_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
