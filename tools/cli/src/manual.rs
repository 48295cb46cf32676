//! The manual pages. Those in `man/` have the prose, and the arguments and settings are filled in from the code.

use clap::{Arg, Command, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
pub enum Page {
    Weft,
    #[value(name = "fi_weft")]
    Provider,
}

fn roff(text: impl ToString) -> String {
    format!(
        "\\&{}",
        text.to_string().replace('\\', "\\e").replace('-', "\\-")
    )
}

fn item(term: &str, meaning: &str) -> String {
    format!(".TP\n\\fB{}\\fR\n{}.\n", roff(term), roff(meaning))
}

fn section(command: &Command) -> String {
    let argument = |argument: &Arg| {
        let help = argument
            .get_help()
            .map(ToString::to_string)
            .unwrap_or_default();
        let default = argument
            .get_default_values()
            .first()
            .filter(|_| argument.get_action().takes_values());
        item(
            &argument.to_string(),
            &(help
                + &default
                    .map(|value| format!(" (default: {})", value.display()))
                    .unwrap_or_default()),
        )
    };
    let arguments: String = command
        .get_arguments()
        .filter(|argument| argument.get_id() != "help")
        .map(argument)
        .collect();
    let (usage, about) = (
        command.clone().render_usage().to_string(),
        command.get_about().cloned().unwrap_or_default(),
    );
    format!(
        ".SS {}\n{}.\n{arguments}",
        roff(usage.trim_start_matches("Usage: ")),
        roff(about)
    )
}

pub fn render(page: Page, mut command: Command) -> String {
    command.build();
    let parts = command
        .get_subcommands()
        .filter(|part| !part.is_hide_set() && part.get_name() != "help");
    let settings = weft_settings::HELP
        .iter()
        .map(|(name, help)| item(&format!("FI_WEFT_{}", name.to_uppercase()), help));
    let page = match page {
        Page::Weft => include_str!("../man/weft.1.in")
            .replace("@COMMANDS@\n", &parts.map(section).collect::<String>()),
        Page::Provider => include_str!("../man/fi_weft.7.in")
            .replace("@SETTINGS@\n", &settings.collect::<String>()),
    };
    page.replace("@VERSION@", env!("CARGO_PKG_VERSION"))
}
