//! A row of JSON Lines.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::Encoder;
use crate::tokenizer::{Conversation, Token, field};

const ROLES: [&str; 6] = ["system", "user", "assistant", "tool", "developer", "ipython"];
/// The label with which transformers leaves a token out of the loss.
const IGNORED: i64 = -100;

/// No tokens if the line, or its `text`, is blank.
pub(super) fn encode(encoder: &Encoder, line: &str) -> Result<Vec<Token>> {
    // Files that were joined may each have begun with a byte order mark.
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() {
        return Ok(Vec::new());
    }
    ensure!(line.starts_with('{') && line != "{", "it is no JSON object: each line must have one whole row");
    let row: Value =
        serde_json::from_str(line).map_err(|error| anyhow!("{}", error.to_string().replace("line 1 ", "")))?;
    if let Some(ids) = field(&row, "input_ids") {
        return of_ids(&row, &ids);
    }
    if let Some(messages) = field(&row, "messages") {
        encoder.has_turns.store(true, Relaxed);
        return encoder.tokenizer()?.encode_turns(&conversation(&row, &messages)?);
    }
    let Some(text) = field(&row, "text") else {
        let keys: Vec<_> = row.try_iter()?.take(5).map(|key| format!("`{:.40}`", key.to_string())).collect();
        bail!("it needs `text`, `messages` or `input_ids` that is not null, and has [{}]", keys.join(", "))
    };
    let (text, tokenizer) = (text.as_str().context("its `text` is no string")?, encoder.tokenizer()?);
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut ids = tokenizer.encode(text, true)?;
    ids.extend(tokenizer.end.filter(|end| ids.last() != Some(end)));
    Ok(ids.into_iter().map(|id| (id, true)).collect())
}

fn integers(list: &Value) -> Option<Vec<i64>> {
    list.try_iter()
        .ok()
        .filter(|_| list.kind() == ValueKind::Seq)?
        .map(|it| it.as_i64().filter(|_| it.is_number()))
        .collect()
}

fn of_ids(row: &Value, ids: &Value) -> Result<Vec<Token>> {
    let ids = integers(ids)
        .filter(|ids| !ids.is_empty())
        .context("its `input_ids` is no list of one or more whole numbers")?;
    // A key of that name that holds no list is about something else, such as the row's class.
    let beside = |name| {
        let own = field(row, name).filter(|own| own.kind() == ValueKind::Seq).map(|own| {
            let number = |it: Value| if it.kind() == ValueKind::Bool { Some(it.is_true().into()) } else { it.as_i64() };
            own.try_iter().ok()?.map(number).collect::<Option<Vec<_>>>().filter(|own| own.len() == ids.len())
        });
        own.map(|own| own.with_context(|| format!("its `{name}` must have a whole number for each of its `input_ids`")))
            .transpose()
    };
    let (labels, mask) = (beside("labels")?, beside("attention_mask")?);
    let token = |at: usize| {
        let id = u32::try_from(ids[at]).map_err(|_| anyhow!("it has the token {}", ids[at]))?;
        let label = labels.as_ref().map_or(ids[at], |labels| labels[at]);
        ensure!([IGNORED, ids[at]].contains(&label), "its `labels` must be its `input_ids` or -100, and not shifted");
        Ok((id, label != IGNORED))
    };
    (0..ids.len()).filter(|&at| mask.as_ref().is_none_or(|mask| mask[at] != 0)).map(token).collect()
}

fn conversation(row: &Value, messages: &Value) -> Result<Conversation> {
    ensure!(messages.kind() == ValueKind::Seq, "its `messages` is no list");
    let checked = |(at, it): (usize, Value)| message(&it).with_context(|| format!("message {}", at + 1));
    let messages = messages.try_iter()?.enumerate().map(checked).collect::<Result<Vec<_>>>()?;
    let is_answer = |message: &Value| field(message, "role") == Some("assistant".into());
    ensure!(messages.iter().any(is_answer), "none of its messages is the assistant's, so it has nothing to learn");
    // Tables keep the list as JSON text.
    let tools = field(row, "tools").filter(|tools| tools.as_str() != Some("")).map(|tools| {
        let tools = tools.as_str().map_or(Some(tools.clone()), |text| serde_json::from_str(text).ok());
        tools.filter(|tools| tools.kind() == ValueKind::Seq).context("its `tools` is no list")
    });
    Ok(Conversation { messages, tools: tools.transpose()? })
}

/// The same with one string as its content, and without the nulls that tables fill in.
fn message(message: &Value) -> Result<Value> {
    let role = field(message, "role").context("it has no `role`")?.to_string();
    ensure!(ROLES.contains(&role.as_str()), "its role is `{role:.40}`, not `system`, `user`, `assistant` or `tool`");
    let content = match field(message, "content") {
        None if field(message, "tool_calls").is_some() => Some(String::new()),
        Some(parts) if parts.kind() == ValueKind::Seq => {
            parts.try_iter()?.map(|part| Some(field(&part, "text")?.as_str()?.to_owned())).collect()
        }
        content => content.as_ref().and_then(Value::as_str).map(str::to_owned),
    };
    let others = message.try_iter()?.filter_map(|key| Some((key.clone(), field(message, key.as_str()?)?)));
    Ok(Value::from_pairs(others.chain([("content".into(), content.context("its `content` is no text")?.into())])))
}
