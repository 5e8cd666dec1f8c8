//! Data files as people save them, and which tokens the loss counts.

use serde_json::{Value, json};

use crate::common::*;

fn loss_of(model: &Model, name: &str, contents: impl AsRef<[u8]>, flags: &str) -> Value {
    model.write(name, contents);
    model.finetune(&format!("--data {name} --in-order --steps 2 --batch 3 --lr 0.01 {flags}"))["loss"].take()
}

/// A row of `input_ids` for a text in which the loss counts what is between `[` and `]`.
fn marked(text: &str) -> Value {
    let pieces = || {
        text.split(['[', ']'])
            .enumerate()
            .flat_map(|(at, piece)| ids(piece).into_iter().map(move |id| (id, at % 2 == 1)))
    };
    let labels: Vec<_> = pieces().map(|(id, counts)| if counts { id as i64 } else { -100 }).collect();
    json!({"input_ids": pieces().map(|(id, _)| id).collect::<Vec<_>>(), "labels": labels})
}

fn chat(turns: &[(&str, &str)]) -> Value {
    json!({"messages": turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect::<Vec<_>>()})
}

#[test]
fn the_loss_counts_the_assistants_turns_under_any_kind_of_template() {
    let (model, row) = (
        Model::plain(),
        chat(&[("system", "Be"), ("user", "Hi"), ("assistant", "Yo"), ("user", "a<end>b"), ("assistant", "No")]),
    );
    let tagged = "{% for m in messages %}{% if m.role == 'assistant' %}{%- generation %}{{ m.content }}.{% endgeneration %}{% else %}{{ m.content.upper() | tojson }}{% endif %}{% endfor %}";
    let rewriting =
        "{% for m in messages %}{{ m.role[0] }}{{ '!' if loop.last }}{{ m.content | trim }} </s>{% endfor %}";
    for (template, text) in [
        (
            TEMPLATE,
            "<s><turn>system\nBe<end>\n<turn>user\nHi<end>\n<turn>assistant\n[Yo<end>\n]<turn>user\na«end>b<end>\n<turn>assistant\n[No<end>\n]",
        ),
        (tagged, "\"BE\"\"HI\"[Yo.]\"A«END>B\"[No.]"),
        (rewriting, "sBe </s>uHi </s>a[Yo </s>]ua«end>b </s>a![No </s>]"),
    ] {
        model.set_template(template);
        assert_eq!(
            loss_of(&model, "chat", lines([row.clone()]), ""),
            loss_of(&model, "ids", lines([marked(text)]), ""),
            "{template}"
        );
    }
}

#[test]
fn templates_with_tools_and_dates_give_their_tokens_or_say_what_they_drop() {
    // Like Mistral's, it lists the tools before the last question, and checks the order of the turns.
    let template = "{{ strftime_now('%Y') }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}\
        {% for m in messages if m.role != 'system' %}\
        {% if m == last and tools is iterable and tools | length > 0 %}{{ tools[0].name }}{% endif %}\
        {% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}\
        {% if m.tool_calls %}({{ m.tool_calls[0].name }}){% endif %}{{ m.content }}<end>{% endfor %}";
    let model = Model::plain();
    model.set_template(template);
    let mut row =
        chat(&[("user", "A"), ("assistant", ""), ("tool", "B"), ("assistant", "C"), ("user", "D"), ("assistant", "E")]);
    (row["messages"][1]["tool_calls"], row["tools"]) = (json!([{"name": "f"}]), json!("[{\"name\": \"T\"}]"));
    let rows = [row, chat(&[("user", "A"), ("assistant", "B")])];
    let texts = ["2025A<end>[(f)<end>]B<end>[C<end>]TD<end>[E<end>]", "2025A<end>[B<end>]"];
    assert_eq!(loss_of(&model, "chat", lines(rows), ""), loss_of(&model, "ids", lines(texts.map(marked)), ""));

    model.write("chat", lines([chat(&[("system", "Be"), ("user", "A"), ("assistant", "B")])]));
    assert!(model.refusal("finetune --model model --data chat").contains("leaves out its system message"));
}

#[test]
fn llama_2s_tokenizer_marks_spaces_as_transformers_does() {
    let model = Model::plain();
    let file = std::fs::read_to_string(model.path("model/tokenizer.json")).unwrap();
    let mut file: Value = serde_json::from_str(&file.replace("\" \"", "\"\u{2581}\"")).unwrap();
    (file["normalizer"], file["model"]["byte_fallback"]) =
        (json!({"type": "Prepend", "prepend": "\u{2581}"}), json!(true));
    model.write("model/tokenizer.json", file.to_string());
    for (legacy, text) in [(false, "[<s> a b</s>c</s>]"), (true, "[<s> a b</s> c</s>]")] {
        let settings = json!({"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "legacy": legacy});
        model.write("model/tokenizer_config.json", settings.to_string());
        let found = loss_of(&model, "rows", lines([json!({"text": "a b</s>c"})]), "");
        assert_eq!(found, loss_of(&model, "ids", lines([marked(text)]), ""), "{legacy}");
    }
}

#[test]
fn a_text_gets_the_first_and_the_last_token_once_and_a_plain_file_is_cut_into_examples() {
    let model = Model::plain();
    let expected = loss_of(&model, "ids", lines([marked("[<s>One two</s>]")]), "");
    for text in ["One two", "<s>One two</s>"] {
        assert_eq!(loss_of(&model, "rows", lines([json!({"text": text})]), ""), expected);
    }
    // It is longer than is read at a time, and the held-out examples are its last.
    let text = "A line,\n\nand more. ".repeat(30_000) + "End";
    let all = ids(&format!("<s>{text}</s>"));
    let run = |name: &str, contents: &str| {
        model.write(name, contents);
        model.finetune(&format!("--data {name} --steps 1 --seq-len 50 --held-out 3"))
    };
    let expected = run("ids", &lines(all.chunks(50).map(|ids| json!({"input_ids": ids}))));
    let found = run("text.txt", &format!("\u{feff}\r\n{}\r\n\r\n", text.replace('\n', "\r\n")));
    assert!(found["held_out_loss"].is_f64());
    assert_eq!([&found["loss"], &found["held_out_loss"]], [&expected["loss"], &expected["held_out_loss"]]);
}

#[test]
fn a_file_as_people_save_it_gives_the_same_run() {
    let model = Model::plain();
    let clean = lines([
        json!({"text": "Plain"}),
        chat(&[("user", "Hi"), ("assistant", "Yo")]),
        json!({"input_ids": [5, 6, 7]}),
    ]);
    let expected = loss_of(&model, "clean.jsonl", &clean, "");
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [Vec<u8>; 6] = [
        format!("\u{feff}\r\n{}", clean.replace('\n', " \r\n\r\n")).into(),
        clean.trim_end().into(),
        utf16(&clean),
        clean.replace("{\"text\"", "{\"id\": 7, \"messages\": null, \"labels\": \"a\", \"text\"").into(),
        clean.replace("\"Yo\"", "[{\"type\": \"text\", \"text\": \"Yo\"}], \"tool_calls\": null").into(),
        (clean.replace("[5,6,7]", "[5,6,7,0],\"attention_mask\":[1,true,1,false]") + "{\"text\": \" \"}").into(),
    ];
    for contents in saved {
        assert_eq!(loss_of(&model, "saved.txt", &contents, ""), expected, "{}", String::from_utf8_lossy(&contents));
    }
}

#[test]
fn a_bad_row_is_an_error_with_its_line_before_any_training() {
    let model = Model::plain();
    let rows: [(&[u8], &str); 13] = [
        (b"{\"text\": \"a\"", "EOF while parsing"),
        (b"[1, 2]", "no JSON object"),
        (b"{\"prompt\": \"a\", \"completion\": \"b\"}", "and has [`prompt`, `completion`]"),
        (b"{\"text\": 7}", "`text` is no string"),
        (b"{\"text\": \"caf\xe9\"}", "not UTF-8"),
        (b"{\"input_ids\": [1, 101]}", "the token 101, but the model has only 101"),
        (b"{\"input_ids\": [1, -1]}", "the token -1"),
        (b"{\"input_ids\": [1, \"2\"]}", "no list of one or more whole numbers"),
        (br#"{"input_ids": [1, 2, 3], "labels": [-100, 3]}"#, "a whole number for each"),
        (br#"{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}"#, "not shifted"),
        (br#"{"messages": [{"role": "assistant", "content": "a"}], "tools": "f"}"#, "`tools` is no list"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "none of its messages is the assistant's"),
        (br#"{"messages": [{"role": "human", "content": "a"}]}"#, "message 1: its role is `human`"),
    ];
    for (row, reason) in rows {
        model.write("data.jsonl", [b"\n{\"text\": \"good\"}\r\n\n", row].concat());
        let refusal = model.refusal("finetune --model model --data data.jsonl --ranks 2");
        assert!(
            refusal.starts_with("error: data.jsonl: line 4: ")
                && refusal.contains(reason)
                && refusal.lines().count() == 1,
            "{refusal}"
        );
    }
}

#[test]
fn rows_that_are_cut_are_counted_aloud() {
    let model = Model::plain().with_ids();
    let output = model.run("finetune --model model --data data.jsonl --steps 0 --seq-len 15");
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("10 rows with 115 tokens; 4 rows are cut to --seq-len 15"),
        "{output:?}"
    );
}

#[test]
#[cfg(target_os = "linux")]
fn memory_does_not_grow_with_the_data() {
    let model = Model::plain();
    let peak = |rows: usize| {
        model.write("data.jsonl", lines([json!({"input_ids": vec![7; 50], "note": "x".repeat(4000)})]).repeat(rows));
        model.finetune("--data data.jsonl --steps 1 --in-order")["peak_rss_bytes"].as_u64().unwrap()
    };
    assert!(peak(20_000) < peak(200) + (16 << 20));
}
