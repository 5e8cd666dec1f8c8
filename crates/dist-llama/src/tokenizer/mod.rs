//! Between text and a model's tokens.

mod template;

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::Value;
use serde_json::json;
use template::Template;
pub(crate) use template::{Conversation, field};

use crate::files::{Folder, Object};

/// Stands around the name of a special token within a message, where that is only text. Unicode keeps it for such uses.
const QUOTE: char = '\u{fdd0}';

/// A token, and whether the loss counts its prediction.
pub(crate) type Token = (u32, bool);

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The same, for which special tokens' names are text.
    literal: OnceLock<tokenizers::Tokenizer>,
    special: Vec<String>,
    pub(crate) end: Option<u32>,
    /// An error here matters only to conversations.
    template: Option<Result<Template>>,
}

impl Tokenizer {
    /// `None` if the model has none.
    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>> {
        let Some(text) = folder.text("tokenizer.json")? else { return Ok(None) };
        let mut settings = folder.json("special_tokens_map.json")?.unwrap_or_default();
        settings.extend(folder.json("tokenizer_config.json")?.unwrap_or_default());
        let text = as_transformers_reads_it(text, &settings).context("tokenizer.json")?;
        let mut inner: tokenizers::Tokenizer = text.parse().map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        inner.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let name = |value: &serde_json::Value| value.get("content").unwrap_or(value).as_str().map(str::to_owned);
        let names = settings.iter().filter(|(key, _)| key.ends_with("_token"));
        let names: Vec<_> = names.filter_map(|(key, value)| Some((key.clone(), name(value)?))).collect();

        // A model may have several templates, each with a name.
        let listed = settings.get("chat_template").and_then(|all| match all.as_array() {
            Some(all) => all.iter().find(|it| it["name"] == "default")?["template"].as_str(),
            None => all.as_str(),
        });
        let source = folder.text("chat_template.jinja")?.or(listed.map(str::to_owned));
        let added = inner.get_added_tokens_decoder().into_values();
        Ok(Some(Self {
            end: names.iter().find(|(key, _)| key == "eos_token").and_then(|(_, name)| inner.token_to_id(name)),
            special: added.filter(|token| token.special).map(|token| token.content).collect(),
            template: source.map(|source| Template::new(&source, names)),
            literal: OnceLock::new(),
            inner,
        }))
    }

    pub(crate) fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// With `is_start`, it adds what the model expects around a text, such as its first token.
    pub(crate) fn encode(&self, text: &str, is_start: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, is_start).map_err(anyhow::Error::from_boxed)?;
        let ids = encoding.get_ids();
        // The text may begin with that token itself.
        let is_doubled = encoding.get_special_tokens_mask().first() == Some(&1) && ids.get(1) == ids.first();
        Ok(ids[usize::from(is_doubled && is_start)..].to_vec())
    }

    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(anyhow::Error::from_boxed)
    }

    /// A conversation's tokens, of which the assistant's count.
    pub(crate) fn encode_turns(&self, conversation: &Conversation) -> Result<Vec<Token>> {
        let (text, turns) = self.template()?.with_turns(&self.quoted(conversation)?, &self.special)?;
        let counts = |at: &Range<usize>| turns.iter().any(|turn| at.end > turn.start && at.start < turn.end);
        Ok(self.encode_quoted(&text)?.iter().map(|(id, at)| (*id, counts(at))).collect())
    }

    /// The special token with which the chat template ends the assistant's turn.
    pub(crate) fn turn_end(&self) -> Option<u32> {
        let messages = ["user", "assistant"].map(|role| minijinja::context! { role, content => "Hi" }).into();
        let tokens = self.encode_turns(&Conversation { messages, tools: None }).ok()?;
        let mut names =
            tokens.iter().rev().filter(|it| it.1).map_while(|it| Some((it.0, self.inner.id_to_token(it.0)?)));
        let is_blank = |id: u32| self.inner.decode(&[id], false).is_ok_and(|text| text.trim().is_empty());
        names.find(|(id, _)| !is_blank(*id)).filter(|(_, name)| self.special.contains(name)).map(|(id, _)| id)
    }

    /// The tokens after which the assistant answers `prompt`.
    pub(crate) fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let messages = vec![minijinja::context! { role => "user", content => prompt }];
        let Conversation { messages, tools } = self.quoted(&Conversation { messages, tools: None })?;
        let text = self.template()?.render(&messages, &tools, true)?;
        Ok(self.encode_quoted(&text)?.into_iter().map(|(id, _)| id).collect())
    }

    fn template(&self) -> Result<&Template> {
        let template =
            self.template.as_ref().context("the model has no chat template: use `text` rows, or an instruct model")?;
        template.as_ref().map_err(|error| anyhow!("the model's chat template cannot be read: {error}"))
    }

    fn quoted(&self, Conversation { messages, tools }: &Conversation) -> Result<Conversation> {
        let messages = messages.iter().map(|message| self.quote(message)).collect::<Result<_>>()?;
        Ok(Conversation { messages, tools: tools.as_ref().map(|tools| self.quote(tools)).transpose()? })
    }

    fn quote(&self, value: &Value) -> Result<Value> {
        use minijinja::value::ValueKind::{Map, Seq};
        if let Some(text) = value.as_str() {
            ensure!(
                !text.contains(|it| (QUOTE..='\u{fdd3}').contains(&it)),
                "it has one of the noncharacters U+FDD0 to U+FDD3"
            );
            let named = self.special.iter().filter(|name| text.contains(*name));
            return Ok(named
                .fold(text.to_owned(), |text, name| text.replace(name, &format!("{QUOTE}{name}{QUOTE}")))
                .into());
        }
        match value.kind() {
            Seq => value.try_iter()?.map(|item| self.quote(&item)).collect(),
            Map => {
                let pair = |key: Value| Ok((self.quote(&key)?, self.quote(&value.get_item(&key)?)?));
                Ok(Value::from_pairs(value.try_iter()?.map(pair).collect::<Result<Vec<_>>>()?))
            }
            _ => Ok(value.clone()),
        }
    }

    /// Each token with its bytes in `text`.
    fn encode_quoted(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let literal = || {
            let mut literal = self.inner.clone();
            literal.set_encode_special_tokens(true);
            literal
        };
        let (mut tokens, mut start) = (Vec::new(), 0);
        for (number, piece) in text.split(QUOTE).enumerate() {
            let tokenizer = if number % 2 == 1 { self.literal.get_or_init(literal) } else { &self.inner };
            let encoding = tokenizer.encode(piece, false).map_err(anyhow::Error::from_boxed)?;
            let places = encoding.get_offsets().iter().map(|(first, end)| start + first..start + end);
            tokens.extend(encoding.get_ids().iter().copied().zip(places));
            start += piece.len() + QUOTE.len_utf8();
        }
        Ok(tokens)
    }
}

/// transformers' `LlamaTokenizer` takes only the vocabulary from the file, and marks spaces as its settings say.
fn as_transformers_reads_it(text: String, settings: &Object) -> Result<String> {
    let is = |key: &str, value: bool| settings.get(key).and_then(serde_json::Value::as_bool) == Some(value);
    if !settings.get("tokenizer_class").and_then(|it| it.as_str()).is_some_and(|it| it.starts_with("LlamaTokenizer")) {
        return Ok(text);
    }
    let mut file: Object = serde_json::from_str(&text)?;
    // Some models with byte-level tokens name that class too.
    if file.get("model").is_none_or(|model| model["byte_fallback"] != true) {
        return Ok(text);
    }
    let scheme = match (is("add_prefix_space", false), is("legacy", true)) {
        (true, _) => "never",
        (false, true) => "always",
        (false, false) => "first",
    };
    let marker = json!({"type": "Metaspace", "replacement": "\u{2581}", "prepend_scheme": scheme, "split": false});
    file.extend([("normalizer".to_owned(), json!(null)), ("pre_tokenizer".to_owned(), marker)]);
    Ok(serde_json::to_string(&file)?)
}
