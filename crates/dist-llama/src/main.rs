//! Fine-tunes a Llama, Mistral or Qwen model from Hugging Face's files, and generates text with one.

fn main() -> std::process::ExitCode {
    dist_llama::run(std::env::args_os())
}
