"""Open a chat model by name. Roles that name the same local model share one loaded copy."""

from probekit.sampling.chat import Chat
from probekit.sampling.chat_settings import OPTIONAL, ChatSettings

_AGENT_ONLY = {"revision", "trust_remote_code", "chat_template", "tool_format", "layout", *OPTIONAL}


def open_chat(model: str, url: str | None = None, settings: ChatSettings | None = None) -> Chat:
    """``model`` at ``url``, or else loaded here.

    What ``settings`` says of one particular model, such as its revision, holds for the agent's.
    """
    given = settings or ChatSettings()
    same = (model, url) == (given.model, given.url)
    names = [name for name in ChatSettings.model_fields if same or name not in _AGENT_ONLY]
    # Settings that were left open stay open, so that they can be fitted to a thinking model.
    plain = ChatSettings()
    values = {
        name: getattr(given, name)
        for name in names
        if name in given.model_fields_set or getattr(given, name) != getattr(plain, name)
    }
    role = ChatSettings.parse(values | {"model": model, "url": url})
    if role.url:
        from probekit.sampling.remote_chat import EndpointChat

        return EndpointChat(role)
    from probekit.sampling.chat_local import LocalChat, shared_weights

    return LocalChat(shared_weights(role), role)
